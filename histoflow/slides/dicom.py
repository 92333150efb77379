"""A DICOM slide is a series of files, any one of which OpenSlide opens as the whole."""

from pathlib import Path


def series_in(folder: Path) -> list[list[Path]]:
    """The .dcm files directly in a folder, by series. An unreadable file is a series of its own, and fails later."""
    files = [file for file in sorted(folder.iterdir()) if is_dicom(file) and file.name[0] != "." and file.is_file()]
    series: dict[object, list[Path]] = {}
    for file in files:
        series.setdefault(_series_uid(file) or file, []).append(file)
    return list(series.values())


def is_dicom(path: Path) -> bool:
    return path.suffix.lower() == ".dcm"


def _series_uid(file: Path) -> str | None:
    import pydicom

    try:
        return pydicom.dcmread(file, stop_before_pixels=True, specific_tags=["SeriesInstanceUID"]).get(
            "SeriesInstanceUID"
        )
    except Exception:  # pydicom has no one error class for a damaged file
        return None
