"""DICOM and AVIF files decode to the right pixels."""

import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import byrote
from byrote.data.reading import read_samples

GRADIENT = np.arange(256, dtype=np.uint8).reshape(8, 32)


def write_dicom(path, pixels, interpretation="MONOCHROME2", **attributes):
    pydicom = pytest.importorskip("pydicom")
    dataset = pydicom.Dataset()
    dataset.update({"SOPClassUID": pydicom.uid.CTImageStorage, "PatientName": "Confidential^Name", **attributes})
    dataset.set_pixel_data(pixels, interpretation, 8 * pixels.itemsize)
    dataset.save_as(path, enforce_file_format=True)
    return path


def read_pixels(data):
    images = read_samples(data, "train")
    return np.array([images.open(row) for row in range(len(images))])


def test_avif_is_decoded(tmp_path):
    Image.fromarray(GRADIENT).save(tmp_path / "a.AVIF", quality=100)
    np.testing.assert_allclose(read_pixels(tmp_path)[0].astype(int), GRADIENT, atol=2)


@pytest.mark.parametrize("name", ["a.dcm", "A.DCM", "IM0001", "1.2.840.5"])
def test_dicom_is_detected_in_any_container(tmp_path, name):
    (directory := tmp_path / "set").mkdir()
    path = write_dicom(directory / name, GRADIENT)
    archives = [shutil.make_archive(directory, archive_format, directory) for archive_format in ("zip", "tar")]
    for data in (path, [path], directory, *archives):
        np.testing.assert_array_equal(read_pixels(data), [GRADIENT])


def test_dicom_rescale_is_applied(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", GRADIENT.astype(np.uint16) ** 2 // 32, RescaleSlope=-2, RescaleIntercept=900)
    np.testing.assert_array_equal(read_pixels(path), read_pixels([900 - 2 * (GRADIENT.astype(int) ** 2 // 32)]))


def test_monochrome1_is_inverted(tmp_path):
    np.testing.assert_array_equal(read_pixels(write_dicom(tmp_path / "a", GRADIENT, "MONOCHROME1")), [255 - GRADIENT])


def test_each_color_frame_is_an_item(tmp_path, rng):
    frames = rng.integers(256, size=(3, 8, 9, 3), dtype=np.uint8)
    write_dicom(tmp_path / "a.dcm", frames[:2], "RGB")
    Image.fromarray(frames[2]).save(tmp_path / "b.png")
    (tmp_path / "metadata.csv").write_text("file_name,text\na.dcm,clip\nb.png,still\n")
    images = read_samples(tmp_path, "train")
    assert (images.ids, images.fields) == (["a.dcm#0", "a.dcm#1", "b.png"], {"text": ["clip", "clip", "still"]})
    assert images.size(1) == (9, 8)
    np.testing.assert_array_equal(read_pixels(tmp_path), frames)


def test_dicom_without_image_is_listed_as_ignored(tmp_path):
    pydicom = pytest.importorskip("pydicom")
    write_dicom(tmp_path / "a.dcm", GRADIENT)
    report = pydicom.Dataset()
    report.update({"SOPClassUID": pydicom.uid.BasicTextSRStorage, "SOPInstanceUID": "1.2.3"})
    report.save_as(tmp_path / "report.dcm", implicit_vr=True, enforce_file_format=True)
    images = read_samples(tmp_path, "train")
    assert (images.ids, images.notes[0].names) == (["a.dcm"], ("report.dcm",))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_dicom_truncated_at_any_offset_is_rejected(tmp_path):
    content = write_dicom(path := tmp_path / "a.dcm", GRADIENT).read_bytes()
    for byte_count in range(0, len(content), 3):
        path.write_bytes(content[:byte_count])
        with pytest.raises(byrote.InputError, match=r"a.dcm cannot be read \(truncated"):
            read_pixels(path)


def test_undecodable_compression_names_decoder(tmp_path):
    pydicom = pytest.importorskip("pydicom")
    dataset = pydicom.dcmread(path := write_dicom(tmp_path / "a.dcm", GRADIENT))
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLSLossless
    dataset.PixelData = pydicom.encaps.encapsulate([bytes(16)])
    dataset.save_as(path)
    with pytest.raises(byrote.InputError, match=r"cannot be decoded from JPEG-LS.*pip install"):
        read_pixels(path)


def test_missing_pydicom_names_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    (tmp_path / "a.dcm").touch()
    with pytest.raises(byrote.InputError, match=r"pip install 'byrote\[medical\]'"):
        read_samples(tmp_path, "train")


def test_patient_attributes_are_not_in_result(tmp_path, scenes):
    (directory := tmp_path / "set").mkdir()
    for index, pixels in enumerate(scenes[:12, ..., 0]):
        write_dicom(directory / f"{index}.dcm", pixels.astype(np.int16) * 5 - 1000)
    assert byrote.audit(directory, directory, out=tmp_path / "out").verbatim_train == 12
    assert not any(b"Confidential" in path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
