import pytest

from cnf_jax.errors import UserError
from tests.data.custom.helpers import get_column_by_name, get_labels_by_name, load_custom, write_classes, write_table

LABELS = ["1", "2", "2"] * 4


EXPECTED = {f"images/{index}.png": label for index, label in enumerate(LABELS)}


@pytest.fixture
def write_labels(tmp_path):
    write_classes(tmp_path, {"images": len(LABELS)})

    def write_rows(header, row, name="labels.csv"):
        lines = [row.format(n=index, label=label, patient=index // 3) for index, label in enumerate(LABELS)]
        (tmp_path / name).write_text("\n".join([header, *lines]))
        return tmp_path

    return write_rows


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("file,label", "{n}.png,{label}"),
        ("", "images/{n}.png,{label}"),
        ("\ufeffGrade;Image\r", "{label},0;C:\\data\\images\\{n}.PNG\r\n;\r"),
        ("Survey 2024,,\n\nid, patient , Class", '{n},{patient}, "{label}"'),
        ("file,weight,label\n,kg,", "{n}.png,{patient},{label}"),
        ("Survey,,,\nfile,width,height,label\n-,mm,mm,-", "{n}.png,{patient},{n},{label}"),
        ("id;weight;label\n[name];[kg];[grade]", "{n};{label}.5;{label}"),
        ("Survey,2024,north\n,weight,label", "{n}.png,{patient},{label}"),
        ("Survey,2024,\n,weight,label", "{n}.png,{patient},{label}"),
        ("\tid\tlabel", "{n}\t00{n}\t{label}.0"),
    ],
)
def test_table_dialects_give_the_same_labels(write_labels, header, row):
    assert get_labels_by_name(load_custom(write_labels(header, row))) == EXPECTED


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("file,a,b", "{n}.png,{label},{patient}", "columns a, b. Set data.label_column"),
        ("file,label,weight\nname,grade,kg", "{n}.png,{label},{patient}", "grade, kg.* units, remove their row"),
        ("file,label\ngone.png,1", "{n}.png,{label}", "Line 2 .* 'gone.png', which does not exist"),
        ("file,label\n0.png,2", "{n}.png,{label}", "Line 3 .* as '1', and line 2 .* as '2'"),
        ("file,label", "{n}.png,1", "at least two classes"),
        ("file,patient,label", "{n}.png,{patient},", "has no labels"),
        ("file,label", "{n}.png,cat, {label}", "more cells than the header"),
    ],
)
def test_ambiguous_tables_are_rejected(write_labels, header, row, message):
    with pytest.raises(UserError, match=message):
        load_custom(write_labels(header, row))


def test_label_and_group_columns_are_selected_by_name(write_labels):
    dataset = load_custom(
        write_labels("file,Grade,b,Patient", "{n}.png,{label},x,{patient}") / "labels.csv",
        label_column="grade",
        groups="patient",
    )
    assert get_labels_by_name(dataset) == EXPECTED
    patients = [{int(name[7:-4]) // 3 for name in split["name"]} for split in dataset.splits.values()]
    assert list(map(len, patients)) == [2, 1, 1]


def test_split_column_assigns_splits(tmp_path):
    write_classes(tmp_path, {"x": 6})
    rows = [f"{index}.png,{index % 2},{split}" for index, split in enumerate(["train", "Val", "test"] * 2)]
    (tmp_path / "all.csv").write_text("\n".join(["file,label,split", *rows]))
    assert sorted(load_custom(tmp_path).validation["name"]) == ["x/1.png", "x/4.png"]


@pytest.mark.parametrize("directories", [("a", "b"), ("images",)])
def test_split_tables_combine_with_other_label_sources(tmp_path, directories):
    names = list(write_classes(tmp_path, dict.fromkeys(directories, 12 // len(directories))))
    if len(directories) == 1:
        (tmp_path / "all.csv").write_text("\n".join(f"{name},{'xy'[n % 2]}" for n, name in enumerate(names)))
    (tmp_path / "train.csv").write_text("\n".join(["file", *names[3:-3]]))
    (tmp_path / "test.csv").write_text("\n".join(["file", *names[:3], *names[-3:]]))
    assert set(load_custom(tmp_path).test["name"]) == {*names[:3], *names[-3:]}


def test_single_table_name_does_not_define_a_split(tmp_path):
    names = write_classes(tmp_path, {"images": 8})
    (tmp_path / "test_run.csv").write_text("\n".join(f"{name},{'xy'[n % 2]}" for n, name in enumerate(names)))
    assert len(load_custom(tmp_path).splits) == 3


def test_one_hot_columns_are_classes(tmp_path):
    write_classes(tmp_path, {"x": 6})
    rows = [f"{index}.png,{index % 2},{1.0 - index % 2}" for index in range(6)]
    (tmp_path / "_classes.csv").write_text("\n".join(["file,odd,even", *rows]))
    assert get_column_by_name(load_custom(tmp_path), "label") == {f"x/{index}.png": index % 2 for index in range(6)}


def test_missing_labels_are_skipped(tmp_path):
    write_table(tmp_path / "numbers", ["0", "1", "NA", "", "#N/A"] * 3)
    assert load_custom(tmp_path / "numbers").class_names == ("0", "1")
    write_table(tmp_path / "texts", ["eng", "fra", "nan"] * 3)
    with pytest.raises(UserError, match="nan could be a class"):
        load_custom(tmp_path / "texts")
    assert load_custom(tmp_path / "texts", ignore_label="nan").class_names == ("eng", "fra")
    assert load_custom(tmp_path / "texts", task="classification").class_names == ("eng", "fra", "nan")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-8-sig"])
def test_excel_encodings_are_decoded(tmp_path, encoding):
    expected = write_table(tmp_path, ("niño", "café") * 4, encoding=encoding, image_directories=("batch1", "batch2"))
    with pytest.raises(UserError, match="labels differ from the directories"):
        load_custom(tmp_path)
    assert get_labels_by_name(load_custom(tmp_path / "labels.csv")) == expected


@pytest.mark.parametrize(("encoding", "classes"), [("cp1251", ("кошка", "собака")), ("gbk", ("猫", "狗"))])
def test_non_latin_code_pages_are_rejected(tmp_path, encoding, classes):
    write_table(tmp_path, classes * 4, encoding=encoding)
    with pytest.raises(UserError, match="Save it as UTF-8"):
        load_custom(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labels.csv", b"PK\3\4\0\0\x81", "Cannot read .*labels.csv"),
        ("labels.csv", b"file,label\nbatch1/0.png,a,b", "more cells than the header"),
        ("labels.csv", b"file,label\nx.jpg,a\ny.jpg,b", "None of the files"),
        ("labels.xlsx", b"PK\3\4", "Save it as CSV"),
        ("labels.txt", "file\tlabel\nbatch1/0.png\ta\nbatch1/1.png\tb\nbatch2/0.png\ta".encode("utf-16"), "is a table"),
    ],
    ids=["binary", "ragged", "other_names", "xlsx", "txt"],
)
def test_unreadable_table_prevents_directory_labels(tmp_path, name, content, message):
    write_classes(tmp_path, {"batch1": 3, "batch2": 3})
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_custom(tmp_path)
    assert load_custom(tmp_path, labels="folders").class_names == ("batch1", "batch2")
