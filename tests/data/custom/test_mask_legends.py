import pytest

from cnf_jax.data.custom.file_index import index_directory
from cnf_jax.data.custom.mask_legends import read_mask_legend
from cnf_jax.data.mask_encoding import pack_colors

GREEN = int(pack_colors([0, 200, 0]))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# label:color_rgb:parts:actions\nclass 1:0,200,0:head,foot:\nboxes:::", {GREEN: "class 1"}),
        ("7:0,200,0::", {GREEN: "7"}),
        ("cat:0,200,0::\ndog:0,200,0::", {GREEN: "cat or dog"}),
        ("0 200 0\t\ttraffic light\n0 0 0 5", {GREEN: "traffic light", 0: "5"}),
        ("name;r;g;b;class_11\r\ncat;0;200;0;1\r\n;;;;", {GREEN: "cat"}),
        ("id,name,r,g,b\n1,cat,0,200,0", {GREEN: "cat"}),
        ("g,b,r,name\n200,0,0,cat", {GREEN: "cat"}),
        ("_background_\n5 cent\n2 euro", {0: "_background_", 1: "5 cent", 2: "2 euro"}),
        ("cat 0 200 0", {GREEN: "cat"}),
        ('Pixel Value, Class\n0, background\n1, 0\n2, "a, b"', {0: "background", 1: "0", 2: "a, b"}),
        ("__ignore__\n_background_\nclass 1", {-1: "__ignore__", 0: "_background_", 1: "class 1"}),
        ("_background_\n1\n2", {0: "_background_", 1: "1", 2: "2"}),
        ("cat\ndog", {}),
        ("a.png,1\nb.png,2", {}),
    ],
)
def test_legend_formats(tmp_path, text, expected):
    (tmp_path / "classes.txt").write_text(text)
    assert read_mask_legend(index_directory(tmp_path), allow_conflicts=False) == expected


@pytest.mark.parametrize("row", ['"cat:0,200,0::"', '"cat:0","200","0::"', '"cat:0";200;"0::"'])
def test_labelmap_quoted_by_a_spreadsheet(tmp_path, row):
    (tmp_path / "labelmap.txt").write_text(f'"# label:color_rgb:parts:actions"\n{row}\n')
    assert read_mask_legend(index_directory(tmp_path), allow_conflicts=False) == {GREEN: "cat"}
