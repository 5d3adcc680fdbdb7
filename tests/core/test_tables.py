import csv
import gzip

import openpyxl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from eigenslide.core import table_files
from eigenslide.core.errors import InputError
from eigenslide.core.tables import read_table, write_csv

IDS = ["007", "7", "1e5", "NA", "1234567890123456789", "O'Neil", "50%", "#12"]
CLEAN = "patient,msi\nP1,MSI\nP2,MSS\n"


def written(folder, content, name="table.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder / name)


def workbook(folder, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(folder / "book.xlsx")
    return str(folder / "book.xlsx")


def test_ids_stay_text_in_every_format(tmp_path):
    text = "id,n\n" + "".join(f"{one},7\n" for one in IDS)
    parquet.write_table(pa.table({"id": IDS, "n": [7.0] * len(IDS)}), tmp_path / "t.parquet")
    for uri in (
        written(tmp_path, text),
        written(tmp_path, gzip.compress(text.encode()), "table.csv.gz"),
        workbook(tmp_path, data=[["id", "n"], *([one, 7] for one in IDS)]),
        str(tmp_path / "t.parquet"),
    ):
        assert read_table(uri).rows == [[one, "7"] for one in IDS]


@pytest.mark.parametrize(
    "text",
    [
        *(CLEAN.replace(",", separator) for separator in "\t;|"),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n", ",,\n")),
        "\ufeff" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        "MSI\n\n" + CLEAN,
        "Exported:,today\n\n" + CLEAN,
        "Details,Values\n" + CLEAN,
        "# made by us, today\n" + CLEAN + "# end, really\n",
        "#" + CLEAN,
        "#Patient,MSI\n#STRING,STRING\n" + CLEAN,
        CLEAN.replace("msi\n", "msi\nbarcode,status\nCDE_ID:1,CDE_ID:\n"),
        CLEAN.replace("P2", "patient,msi\nP2"),
        CLEAN.replace("patient,msi", " PATIENT ,Msi\u00a0"),
        CLEAN + "Total,2\n",
        ",patient,,msi\n,P1,,MSI\n,P2,,MSS\n",
    ],
)
def test_untidy_files_give_the_clean_result(tmp_path, text):
    table = read_table(written(tmp_path, text), wanted=["patient", "msi"])
    assert len(table.columns) == 2
    assert (table.cells("patient"), table.cells("msi")) == (["P1", "P2"], ["MSI", "MSS"])


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("resection,patient,y\nPartial,P1,1\nPartial,P2,0\nTotal,P3,1", "P1 P2 P3"),
        ("note,resection,patient\n,Partial,Ann\n,Partial,Bo\n,Total,Cy", "Ann Bo Cy"),
        ("resection,patient,y\nPartial,1,1\nPartial,2,0\nTotal,3,1", "1 2 3"),
        ("resection,patient,y\nPartial,0,1\nPartial,1,0\nTotal,2,1", "0 1 2"),
        ("resection,patient,y\nPartial,20-11,1\nPartial,21-5,0\nTotal,21-17,1", "20-11 21-5 21-17"),
        ("resection,patient,y\nPartial,7,MSI\nPartial,9,MSS\nTotal,2,MSI", "7 9 2"),
        ("patient,y\nLee,MSI\nWong,MSS\nSum,MSI", "Lee Wong Sum"),
        ("site,patient,y\nA,P1,1\nB,P2,0\nTotal,,1", "P1 P2"),
        ("site,patient,y\nA,P1,1\nB,P2,0\nTotal,-,1", "P1 P2"),
        ("site,patient,y\nA,P1,1\nB,P2,0\nTotal,2,1", "P1 P2"),
        ("site,patient,y\nA,P1,1\nB,P2,0\nTotal,n = 2,1 (50%)", "P1 P2"),
        ("site,patient,y\nA,P1,1\nB,P2,0\nTotal,2 patients,1", "P1 P2"),
        ("site,patient,y\nA,11,1\nB,12,0\nTotal,2,1", "11 12"),
        ("site,patient,y\nA,11,1\nB,12,0\nTotal,23,1", "11 12"),
        ("patient,age\nP1,60\nP2,63\nGrand total:,61.5", "P1 P2"),
        ("patient,y\nP1,60\nP2,63\nTotal,61", "P1 P2"),
    ],
)
def test_a_last_row_that_says_total_stays_if_it_is_a_patient(tmp_path, text, ids):
    rows = [line.split(",") for line in text.splitlines()]
    for uri in (written(tmp_path, text), workbook(tmp_path, data=rows)):
        assert read_table(uri, wanted=["patient", "y"]).cells("patient") == ids.split()


def test_a_value_that_looks_like_a_wanted_name_is_no_header(tmp_path):
    table = read_table(written(tmp_path, CLEAN.replace("msi", "status")), wanted=["MSI"])
    assert table.columns == ("patient", "status")


def test_one_column_is_not_split_at_stray_punctuation(tmp_path):
    table = read_table(written(tmp_path, "path\na;b.svs\nc.svs\nd.svs\n"), wanted=["path"])
    assert table.cells("path") == ["a;b.svs", "c.svs", "d.svs"]


def test_lines_count_as_an_editor_does(tmp_path):
    assert read_table(written(tmp_path, 'title\n\na,b\n"x\ny",1\n\nz,2\n')).lines == [4, 7]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (CLEAN + "P3,MSI,high\nP4,MSS\n", "line 4 has 3 cells"),
        (CLEAN + 'P3,"MSI\nP4,MSS\n', "line 4: a quotation mark"),
        ((CLEAN + "Zoë,MSS\n").encode("cp1252"), r"not UTF-8 text \(line 4\)"),
        (CLEAN.encode("utf-16-le"), "not UTF-8"),
        (b"PK\x03\x04 cut short", "as a workbook"),
        (b"PAR1\x15 cut short", "as Parquet"),
        ("patient,msi,msi\nP1,MSI,MSS\n", "two different columns 'msi'"),
        ("patient,msi_status\nP1,MSI\n", "did you mean 'msi_status'"),
    ],
)
def test_what_cannot_be_read_names_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_table(written(tmp_path, content), wanted=["patient", "msi"]).cells("msi")


def test_the_limit_applies_to_unpacked_size(tmp_path, monkeypatch):
    monkeypatch.setattr(table_files, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        read_table(written(tmp_path, gzip.compress(CLEAN.encode() * 100), "table.csv.gz"))


def test_the_sheet_is_found_by_its_columns_or_must_be_named(tmp_path):
    rows = [["id", "msi"], ["P1", "MSI"]]
    legend = [["column", "meaning"], ["msi", "status"]]
    assert read_table(workbook(tmp_path, legend=legend, a=rows), wanted=["msi"]).rows == rows[1:]
    uri = workbook(tmp_path, a=rows, b=[rows[0], ["P2", "MSS"]])
    with pytest.raises(InputError, match="several sheets that fit: 'a', 'b'"):
        read_table(uri, wanted=["msi"])
    assert read_table(uri, sheet="B").rows == [["P2", "MSS"]]


@given(st.lists(st.text("=+-@'# \t\r\n\",;a1", max_size=5), min_size=1, max_size=5))
def test_written_text_is_no_formula_and_reads_back(tmp_path_factory, ids):
    path = tmp_path_factory.getbasetemp() / "out" / "scores.csv"
    write_csv(str(path), ["id", "score"], [(one, -0.5) for one in ids])
    with path.open(newline="") as file:
        _, *rows = csv.reader(file)
    assert all(not one.startswith(tuple("=+-@\t\r")) and score == "-0.5" for one, score in rows)
    assert read_table(str(path), wanted=["id"]).cells("id") == ids
