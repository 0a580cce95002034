import pytest
from PIL import Image

import a4d
from a4d_eval.attacks.classifiers import load_classifier
from a4d_eval.datasets.layouts import SURFACE_TABLE, load_dataset
from support import save_images

HEADER = "mapillary_image_id,user_id,user_name,captured_at,longitude,latitude,train,surface_type,surface_quality"


def assert_disjoint(dataset, total):
    paths = [s.path for split in (dataset.calibration, dataset.tuning, dataset.test, dataset.train) for s in split]
    assert len(set(paths)) == len(paths) == total


def make_street_surface_vis(directory, photos, format_table=lambda lines: "\n".join(lines)):
    (directory / "s_256").mkdir(parents=True)
    lines = [HEADER]
    for number, photo in enumerate(photos[:30]):
        Image.fromarray(photo).save(directory / "s_256" / f"{number}.jpg")
        lines.append(f'{number},1,"Doe, J",0,13.4,52.5,{number < 24},{("asphalt", "sett")[number % 2]},good')
    (directory / SURFACE_TABLE).write_bytes(format_table(lines).encode())
    return load_dataset(directory)


def test_street_surface_vis_keeps_its_published_test_split(photos, tmp_path):
    dataset = make_street_surface_vis(tmp_path, photos)
    assert_disjoint(dataset, 30)
    assert {(s.path.stem, dataset.classes[s.label]) for s in dataset.test} == {
        (str(number), ("asphalt", "sett")[number % 2]) for number in range(24, 30)
    }


@pytest.mark.parametrize(
    "format_table",
    [
        lambda lines: "\ufeff" + " \r\n\r\n".join(lines).upper() + "\r\n,,,,,,,,\r\n",
        lambda lines: "\n".join(lines).replace(",", ";"),
        lambda lines: "\n".join(lines).replace(",", "\t").replace("Doe\t", "Doe,"),
        lambda lines: "\n".join(["Street surfaces", "", *lines]).replace(",", ", "),
    ],
)
def test_a_label_table_reads_the_same_however_it_was_saved(photos, tmp_path, format_table):
    expected = make_street_surface_vis(tmp_path, photos)
    (tmp_path / "s_256").rename(tmp_path / "earlier")
    assert make_street_surface_vis(tmp_path, photos, format_table) == expected


def test_a_table_without_its_columns_names_them(photos, tmp_path):
    with pytest.raises(a4d.A4dError, match="surface_type"):
        make_street_surface_vis(tmp_path, photos, lambda lines: "\n".join(lines[1:]))


def test_flat_directory_has_no_labels(photo_directory, small_photo_directory):
    dataset = load_dataset(photo_directory)
    assert_disjoint(dataset, 120)
    assert not dataset.classes
    with pytest.raises(a4d.A4dError, match="at least 10"):
        load_dataset(small_photo_directory)


@pytest.mark.slow
def test_classes_that_imagenet_lacks_get_a_probe(photos, tmp_path):
    save_images(photos[0::7], tmp_path / "pilot")
    save_images(photos[1::7], tmp_path / "pet")
    dataset = load_dataset(tmp_path)
    assert_disjoint(dataset, 35)
    predicted = load_classifier("ResNet34", dataset).predict(dataset.read_pixels(dataset.test))
    assert predicted.tolist() == [sample.label for sample in dataset.test]


def test_tiny_imagenet_has_fixed_splits(data):
    dataset = load_dataset(data / "tiny-imagenet-200")
    assert_disjoint(dataset, 4000)
    assert [len(split) for split in (dataset.calibration, dataset.tuning, dataset.test)] == [200, 800, 1000]
    assert dataset.calibration[-1].path.name < dataset.tuning[0].path.name < dataset.test[0].path.name
