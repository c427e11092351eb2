"""Where an uploaded file is stored in a dataset directory."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer_core.panel.upload_targets import UploadTarget, resolve_upload_targets

EXISTING = ["coffee.jpg", "coffee.txt", "trip/cat.png", "trip/cat.txt", "trip/dog.png", "a/owl.png", "b/owl.png"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Coffee.txt", UploadTarget("coffee.txt", exists=True)),
        ("cat.txt", UploadTarget("trip/cat.txt", exists=True)),
        ("dog.txt", UploadTarget("trip/dog.txt")),
        ("dog.png.txt", UploadTarget("trip/dog.png.txt")),
        ("TRIP/new.png", UploadTarget("trip/new.png")),
        ("cat.png", UploadTarget("cat.png")),
        ("new.txt", UploadTarget("new.txt")),
    ],
)
def test_resolve_upload_targets_finds_the_file_to_replace(name, expected):
    assert resolve_upload_targets([name], EXISTING) == [expected]


def test_resolve_upload_targets_keeps_a_caption_beside_its_uploaded_image():
    targets = resolve_upload_targets(["cat.txt", "cat.png"], EXISTING)
    assert targets == [UploadTarget("cat.txt"), UploadTarget("cat.png")]


def test_resolve_upload_targets_rejects_files_individually():
    targets = resolve_upload_targets(["owl.txt", "notes.pdf", "new.png", "New.png"], EXISTING)
    assert [target.error for target in targets] == [
        "matches images in several directories (a, b). Drop it inside its directory",
        "not an image, a caption or a caption table",
        None,
        "another file of this upload has the same name",
    ]


NAMES = st.from_regex(r"([dD]/)?[aAb]\.(png|txt|TXT)", fullmatch=True)


@given(st.lists(NAMES, max_size=5), st.lists(NAMES, max_size=5, unique_by=str.lower))
def test_resolve_upload_targets_never_creates_a_case_variant(names, existing_names):
    targets = resolve_upload_targets(names, existing_names)
    new_paths = [target.path for target in targets if not target.error and not target.exists]
    all_paths = [path.lower() for path in existing_names + new_paths]
    assert len(all_paths) == len(set(all_paths))
