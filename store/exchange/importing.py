"""The verb `import`."""

from eigenslide.core.errors import InputError
from eigenslide.core.locations import absolute
from eigenslide.core.settings import verb
from eigenslide.store.erased import Admission
from eigenslide.store.exchange.from_files import source_of_files
from eigenslide.store.exchange.from_table import source_of_table
from eigenslide.store.exchange.listing import PatientLookup, list_feature_files
from eigenslide.store.exchange.settings import ImportSettings
from eigenslide.store.feature_store import FeatureStore, check_name
from eigenslide.store.ingest import ingest
from eigenslide.store.layout import IngestReport, SlideRecord


@verb(ImportSettings)
def import_features(settings: ImportSettings) -> IngestReport:
    """Store features or tile scores that were made elsewhere, skipping the slides that are done."""
    check_name(settings.features)
    store = FeatureStore.of(settings)
    existing = store.open(settings.features) if settings.features in store.names() else None
    known = {record.slide_id: record for record in existing.slides()} if existing else {}
    patients = PatientLookup(settings, known)
    uri = absolute(settings.source)
    if (files := list_feature_files(uri)) is None:
        source = source_of_table(uri, settings, patients)
    elif settings.columns or settings.ignore or settings.sheet:
        raise InputError(f"{uri!r} is not a table; omit --columns, --ignore and --sheet")
    else:
        recipe = existing.recipe if existing else None
        source = source_of_files(
            files, patients, encoder=settings.encoder, known=known, stored_recipe=recipe
        )
    patients.log_guesses()
    features = store.create(settings.features, source.recipe)
    held = {slide_id for slide_id, record in known.items() if record.state != "failed"}
    admission = Admission(store.uri, held=held, readmit=settings.readmit)

    def admits(record: SlideRecord) -> bool:
        return admission.admits(record.slide_id, record.patient_id, lambda: record.digest)

    report = ingest(source, features, known, admits=admits)
    admission.commit()
    admission.log_left_out()
    features.outcomes.forget_downloads(
        uri, still_failing={record.slide_id for record in source.failed}
    )
    return report.model_copy(update={"erased": sorted(admission.left_out)})
