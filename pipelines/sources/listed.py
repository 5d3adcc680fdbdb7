"""What a slide table says of the slides and tiles that were found."""

from functools import cache

from eigenslide.pipelines.sources.records import Found
from eigenslide.store.identifiers import tcga_barcode
from eigenslide.store.slide_table import Listed, SlideTable


def with_slide_table(found: list[Found], table: SlideTable, *, has_rule: bool) -> list[Found]:
    """The table outranks a manifest. `has_rule`: a pattern or folders cover the other slides."""
    row_of = cache(table.row)

    def listed(one: Found) -> Found:
        slide_id, patient_id, mpp, _ = one.stated
        name = slide_id or _slide_name(one)
        row = row_of(name)
        if one.is_tile and row != Listed() and not tcga_barcode(name):
            slide_id = name
        patient_id, problem = row.patient_id or patient_id, one.problem
        if table.lists_patients and not (patient_id or has_rule or tcga_barcode(one.file.uri)):
            problem = problem or f"the slide table gives {name!r} no patient; add a row for it"
        stated = one.stated._replace(slide_id=slide_id, patient_id=patient_id, mpp=row.mpp or mpp)
        return one._replace(stated=stated, problem=problem)

    return list(map(listed, found))


def _slide_name(one: Found) -> str:
    """Pre-cut tiles go by the barcode in their names, or else by their folder."""
    if not one.is_tile:
        return one.name or one.file.name
    barcode = tcga_barcode(one.file.name)
    return (barcode.slide or barcode.patient) if barcode else one.file.folder.rpartition("/")[2]
