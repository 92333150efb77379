import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histoflow.cohorts.cohort import join_cohort
from histoflow.cohorts.labels import order_classes, tidy_labels
from histoflow.cohorts.question import Question
from histoflow.cohorts.sheets import read_sheet
from histoflow.cohorts.tables import read_table
from histoflow.cohorts.targets import Target
from histoflow.reports.files import write_csv


@pytest.fixture
def table(tmp_path):
    def read(text):
        (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(tmp_path / "t.csv")

    return read


@pytest.mark.parametrize(
    "text",
    [
        "slide_id,grade,mpp\n007,high,0.25\n1.10,low,0.5\n",
        "\ufeffslide_id;grade;mpp\r\n007;high;0,25\r\n1.10;low;0,5\r\n",
        "Our cohort, 2026\n\nSlide ID\tGrade\tMPP\n007\thigh\t0.25\n\t\t\n1.10\tlow\t0.5\n\n",
        'sep=;\n"slide_id";"grade";"mpp"\n"007.svs";"high";"0,25"\n"1.10.SVS";"low";"0,5"',
        "slide_id , grade , mpp,,\n007 , high , .25,,\n1.10, low, 0.50\n007,high,0.25\n",
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(text, table):
    assert table(text).labels("grade") == {"007": "high", "1.10": "low"}
    assert table(text).mpps() == {"007": 0.25, "1.10": 0.5}


def test_ids_stay_text(table):
    assert table("slide_id\n007\n7\n1.10\n12E3\nNA\n").slide_ids == ["007", "7", "1.10", "12E3", "NA"]


def test_a_workbook_reads_as_its_user_sees_it(tmp_path):
    book = openpyxl.Workbook()
    for row in (["A title"], [], ["slide_id", "y"], [7, 1.0], ["b", 0]):
        book.active.append(row)
    book.active["A4"].number_format = "000"
    book.save(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx").labels("y") == {"007": "1", "b": "0"}


def test_spellings_of_a_class_merge_and_placeholders_are_missing():
    cells = ["MSI", "msi", "MSI", "None", "", "[Not Available]", "#N/A", "--", "1.0", "1", "-"]
    assert tidy_labels(cells) == ["MSI", "MSI", "MSI", "None", None, None, None, None, "1", "1", None]
    assert tidy_labels(["+", "-"]) == ["+", "-"]


@pytest.mark.parametrize(
    "pair",
    [("0", "1"), ("wildtype", "mutated"), ("normal", "cancer"), ("ER-", "ER+"), ("non-MSI", "MSI"), ("N0", "N+")],
)
def test_the_positive_class_comes_second(pair):
    assert order_classes(pair) == order_classes(pair[::-1]) == list(pair)
    assert order_classes(pair, pair[0]) == list(pair[::-1])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name,y\na,1\n", "no column named slide_id"),
        ("slide_id,z\na,1\n", "no column 'y'; it has slide_id, z"),
        ("slide_id,y\n", "no rows"),
        ("slide_id,y,Y\na,1,0\n", "2 different columns"),
        ("slide_id,y\na,1,5\n", "line 2 has 3 cells"),
        ('slide_id,y\na,"1\nb,0\n', "quotation marks"),
        ("slide_id,y\nJosé,1\n".encode("cp1252"), "not UTF-8"),
        ("slide_id,patient_id,y\na,p,1\nb,p,0\n", "patient p has 'y' both 1 and 0"),
        ("slide_id,patient_id,y\na,p,1\na,q,1\n", "belongs to both p and q"),
        ("slide_id,patient_id,y\na,p,1\nb,P,1\n", "differ only in letter case"),
        ("slide_id,patient_id,y\na,p,1\nb,,1\n", "line 3: slide b has no patient_id"),
        ("slide_id,patient_id,y,split\na,p,1,train\nb,p,1,test\n", "would leak"),
        ("slide_id,y,split\na,1,trian\n", "not trian"),
    ],
)
def test_bad_tables_are_refused_by_name(text, cause, table, refusal):
    message = refusal(lambda: (table(text).labels("y"), table(text).splits()))
    assert "t.csv" in message
    assert cause in message


def test_rows_and_files_join_by_id_and_the_rest_are_listed(table, refusal):
    read = table("slide_id,patient_id,y\nc,q,\nb,p,1\na,p,1\nd,r,0\n")
    question = Question([Target(name="y", classes=["0", "1"])])
    cohort = question.labelled(question.joined(join_cohort(read, [{"a", "b", "c", "x"}], [])))
    assert [(p.id, p.slide_ids, p.label) for p in cohort.patients] == [("p", ("a", "b"), "1")]
    assert cohort.excluded == {
        "rows with no file": ["d"],
        "files with no row": ["x"],
        "patients with no file": ["r"],
        "patients with no label": ["q"],
    }
    assert "no slide_id matches" in refusal(join_cohort, read, [{"z"}], [])


@given(st.lists(st.text('ab1=+-@,;"é (', min_size=1).map(str.strip).filter(bool), min_size=1))
def test_written_text_reads_back_unchanged(tmp_path_factory, cells):
    path = tmp_path_factory.mktemp("csv") / "t.csv"
    write_csv(path, [{"slide_id": cell, "other": cell} for cell in cells])
    assert read_sheet(path, ["slide_id"]).column("slide_id") == cells


def test_a_formula_is_written_as_text_and_a_number_as_it_is(tmp_path):
    write_csv(tmp_path / "t.csv", [{"a": "=1+1", "b": "@x", "c": "-cmd", "d": "-1", "e": -0.5, "f": "+"}])
    assert (tmp_path / "t.csv").read_text().splitlines()[1] == "'=1+1,'@x,'-cmd,-1,-0.5,+"
