from collections import Counter

import pytest

from cnf_jax.data.custom.annotations.records import scale_objects
from cnf_jax.errors import UserError
from tests.data.custom.annotations.writers import (
    SIZE,
    create_coco,
    create_labelme,
    list_examples,
    parse_directory,
    write_images,
    write_text,
)

VOC_XML = """<annotation><filename>old.jpg</filename><size><width>30</width><height>20</height></size><object>
<part><name>head</name><bndbox><xmin>4</xmin><ymin>4</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></part>
<name>cat</name><difficult>1</difficult><bndbox><xmin>4</xmin><ymin>3</ymin><xmax>15</xmax><ymax>8</ymax></bndbox>
</object></annotation>"""
CVAT_XML = """<annotations>
<image name="a.png" width="30" height="20"><box label="cat" xtl="3" ytl="2" xbr="15" ybr="8"/></image></annotations>"""


@pytest.mark.parametrize(
    ("format_name", "name", "content"),
    [
        ("COCO JSON", "coco.json", create_coco({"a.png": [{"segmentation": [], "bbox": [3, 2, 12, 6]}]})),
        ("labelme JSON", "a.json", create_labelme("a.png", ("cat", "rectangle", [15, 2, 3, 8]))),
        ("CVAT XML", "annotations.xml", CVAT_XML),
        ("YOLO", "labels/a.txt", "0 0.3 0.25 0.4 0.3"),
        ("Pascal VOC XML", "Annotations/a.xml", VOC_XML),
        ("CSV", "boxes.csv", "file,label,x_min,y_min,x_max,y_max\na.png,cat,3,2,15,8"),
        ("CSV", "boxes.csv", "filename;width;height;class;xmin;ymin;xmax;ymax\r\na.png;30;20;cat;3,000;2,0;15;8"),
        ("CSV", "boxes.csv", "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\ncat,3,2,12,6,a.png"),
        ("CSV", "boxes.csv", "ImageID,LabelName,XMin,XMax,YMin,YMax\na,cat,0.1,0.5,0.1,0.4"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_formats_give_the_same_box_and_are_not_segmentation(tmp_path, format_name, name, content):
    write_images(tmp_path, "images/a.png")
    write_text(tmp_path / name, content)
    write_text(tmp_path / "classes.txt", "cat")
    annotations = parse_directory(tmp_path)
    (image,) = annotations.images
    (item,) = scale_objects(image, SIZE)
    assert (image.name, item.class_name, annotations.errors) == ("images/a.png", "cat", [])
    assert item.box == pytest.approx((3, 2, 15, 8))
    assert item.is_crowd == (format_name == "Pascal VOC XML")
    with pytest.raises(UserError, match=f"The {format_name} annotations .* boxes without polygons"):
        list_examples(tmp_path, task="segmentation")


def test_table_lists_images_without_objects_and_names_missing_ones(tmp_path):
    write_images(tmp_path, "a.png", "b.png")
    rows = ["file,label,x1,y1,x2,y2", "a.png,dog,1,1,2,2", "b.png,,,,,", "a.png,cat,1,1,3,3", "c.png,cat,1,1,2,2"]
    write_text(tmp_path / "test.csv", "\n".join(rows))
    annotations = parse_directory(tmp_path)
    assert [(len(image.objects), image.split) for image in annotations.images] == [(2, "test"), (0, "test")]
    assert annotations.errors == [f"Line 5 of {tmp_path / 'test.csv'} annotates the image c.png, which is missing."]


@pytest.mark.slow
def test_real_data_has_the_published_counts(real_data):
    yolo_counts = Counter(
        image.split for image in parse_directory(real_data / "yolo_sample").images for _ in image.objects
    )
    assert yolo_counts == {"train": 72, "validation": 84}
    images = parse_directory(real_data / "bccd").images
    training_ids = (real_data / "bccd/BCCD/ImageSets/Main/train.txt").read_text().split()
    counts = Counter(item.class_name for image in images if image.image_id in training_ids for item in image.objects)
    assert (len(images), counts) == (364, {"RBC": 2382, "WBC": 214, "Platelets": 209})
