"""Captions in tables and in kohya's folders give the training that caption files give."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.datasets import item_of, messages, paint, planned, sample_of, scanned
from support.photos import CAPTIONS

from trainer_core.data.cache_files import load_entry
from trainer_core.data.captions import with_class
from trainer_core.data.metadata import read_table
from trainer_core.data.text_files import read_text_file
from trainer_core.errors import UserError

ROWS = [(f"{name}.jpg", caption) for name, caption in CAPTIONS.items()]


def as_csv(rows=ROWS, header=("file_name", "text"), **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([header, *rows])
    return text.getvalue()


def as_jsonl(picture="file_name", caption="text", prefix="", **layout):
    return "".join(json.dumps({picture: prefix + name, caption: text}, **layout) + "\n" for name, text in ROWS)


@pytest.fixture
def twin(settings, photos):
    """The samples that the caption files gave, which are now gone."""
    samples = planned(settings).samples
    for path in photos.glob("*.txt"):
        path.unlink()
    return samples


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("metadata.csv", as_csv(), "utf-8"),
        ("Metadata.CSV", as_csv(header=("File Name ", "Caption"), delimiter=";"), "utf-8-sig"),
        ("metadata.csv", as_csv(header=("image", "prompt"), delimiter="\t"), "utf-16"),
        ("metadata.csv", "sep=;\r\nMy photos;\r\n;\r\n" + as_csv(delimiter=";") + ";\r\n\r\n", "utf-8"),
        ("metadata.csv", as_csv([("", c, f".\\{n.upper()}") for n, c in ROWS], ("", "text", "file_name")), "utf-8"),
        ("metadata.jsonl", as_jsonl(), "utf-8-sig"),
        ("metadata.jsonl", as_jsonl(caption="prompt", indent=2).replace("\n", "\r\n"), "utf-16"),
        ("metadata.jsonl", as_jsonl("image_path", "caption", "D:\\data\\photos\\"), "utf-8"),
    ],
)
def test_a_table_in_the_folder_captions_it(settings, photos, twin, name, text, encoding):
    (photos / name).write_bytes(text.encode(encoding))
    assert planned(settings).samples == twin
    assert not messages(settings)


def test_a_table_can_be_the_dataset(settings, photos, twin, tmp_path):
    paint(photos / "unlisted.png")
    tables = {
        "musubi.jsonl": as_jsonl("image_path", "caption", f"{photos}/"),
        "moved.jsonl": as_jsonl("image_path", "caption", "/workspace/set/photos/"),
        "keyed.json": json.dumps({f"photos/{name}": {"caption": text} for name, text in CAPTIONS.items()}),
    }
    for name, text in tables.items():
        (tmp_path / name).write_text(text)
        assert planned(settings, dataset=tmp_path / name).samples == twin, name


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("csv", "file_name,text\ncoffee.jpg,a cup, a saucer\n", "line 2 has more cells"),
        ("csv", 'file_name,text\n\ncoffee.jpg,"a cup\nrocket.jpg,a rocket\n', "line 3 is not valid CSV"),
        ("csv", "coffee.jpg,a cup\n", "has no file_name column"),
        ("csv", "file_name,label\ncoffee.jpg,a cup\n", "no column of captions among label"),
        ("csv", "file_name,text\ntea.jpg,a cup\n", "line 2 names tea.jpg"),
        ("csv", "file_name,text\n,a cup\n", "line 2 does not name one picture"),
        ("csv", "file_name,text,repeats\ncoffee.jpg,a cup,0\n", "line 2 has repeats"),
        ("csv", "file_name,text,repeats\ncoffee.jpg,a cup,#REF!\n", "line 2 has repeats"),
        ("csv", "file_name,text\ncoffee.jpg,êîôå\n", "Save it as UTF-8"),
        ("csv", 'file_name,text\ncoffee.jpg,"a cup\nrocket.jpg,a rocket"\n', "line 2 has an unclosed quotation"),
        ("jsonl", as_jsonl() + '{"file_name": "coffee.jpg", "te', "not valid JSON.*line 5"),
        ("jsonl", '\n{"file_name": "coffee.jpg", "text": {"en": "a cup"}}', "line 2 has .* as its text"),
        ("jsonl", '"coffee.jpg"', "line 1 is not an object"),
    ],
)
def test_a_fault_in_a_table_is_named_with_its_line(settings, photos, name, text, cause):
    (photos / f"metadata.{name}").write_bytes(text.encode("cp1252"))
    with pytest.raises(UserError, match=f"metadata.{name}.*{cause}"):
        scanned(settings)
    assert len(scanned(settings, plain_folder=True).items) == 4


@given(
    st.lists(st.text(st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from('\n",;\t'))),
    st.sampled_from(",;\t"),
)
def test_any_caption_survives_a_spreadsheet(tmp_path_factory, captions, separator):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(as_csv([("a.jpg", text) for text in captions], delimiter=separator).encode("utf-8-sig"))
    assert ["".join(row.captions) for row in read_table(path)[0]] == [text.strip() for text in captions]


def test_a_caption_file_overrules_the_table_and_says_so(settings, photos):
    (photos / "metadata.csv").write_text(as_csv([("coffee.jpg", "tea", "x")], ("file_name", "text", "author")))
    assert item_of(settings, "coffee.jpg").caption == f"ohwx, {CAPTIONS['coffee']}"
    assert "coffee.txt, not" in messages(settings)
    assert "are not used: author" in messages(settings)


def test_alternative_captions(settings, photos):
    (photos / "coffee.txt").write_text("a cup\r\n\r\n[trigger] drinks\na cup\n")
    assert item_of(settings, "coffee.jpg").captions == ("a cup ohwx drinks a cup",)
    plan = planned(settings, caption_lines=True, held_out=0)
    sample = sample_of(plan, "coffee.jpg")
    assert [plan.texts.wanted[key][0] for key in sample.texts] == ["ohwx, a cup", "ohwx drinks"]
    (photos / "coffee.txt").unlink()
    rows = [{"file_name": "coffee.jpg", "text": text} for text in (["a cup"], "[trigger] drinks")]
    (photos / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert planned(settings, held_out=0).samples == plan.samples


def test_a_caption_past_512_tokens_is_cached_whole(settings, photos):
    (photos / "coffee.txt").write_text(" ".join(f"w{number}" for number in range(700)))
    plan = planned(settings, fill=True)
    assert len(load_entry(plan.folder, sample_of(plan, "coffee.jpg").text)) == 702


def test_kohyas_folders(settings, tmp_path):
    for name in ("img/10_ohwx man/a", "img/4_ohwx man/deep/b", "img/0_off/c", "reg/1_man/d", "2024_trip/e", "01_x/f"):
        paint(tmp_path / "kohya" / f"{name}.png", caption="written" if name[-1] in "ac" else None)
    found = scanned(settings, dataset=tmp_path / "kohya", held_out=0)
    assert {item.path.stem: (item.repeats, item.caption, item.regularisation) for item in found.items} == {
        "a": (10, "ohwx, written", False),
        "b": (4, "ohwx man", False),
        "d": (1, "man", True),
        "e": (1, "ohwx", False),
        "f": (1, "ohwx", False),
    }
    assert "img/0_off is left out" in found.summary()
    assert "outside the numbered folders are trained too: 2, such as 01_x/f.png" in found.summary()
    plain = scanned(settings, dataset=tmp_path / "kohya", plain_folder=True).items
    assert [(item.repeats, item.regularisation) for item in plain] == [(1, False)] * 6


def test_a_lone_numbered_folder_is_the_run_that_it_always_was(settings, photos, tmp_path):
    samples = planned(settings).samples
    (tmp_path / "img").mkdir()
    photos.rename(tmp_path / "img" / "10_ohwx")
    assert planned(settings, dataset=tmp_path / "img").samples == samples


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("sks, a tusk", "man, a tusk"),
        ("SKS man in tusks", "man in tusks"),
        ("sks manages", "man manages"),
        ("sksの絵", "manの絵"),
    ],
)
def test_the_class_takes_the_triggers_place(caption, expected):
    assert with_class(caption, "sks", "man") == expected


def test_a_table_that_is_none_of_captions_says_how_to_pass_it_over(settings, photos):
    (photos / "metadata.csv").write_text("url,author\n")
    with pytest.raises(UserError, match="Or set plain_folder"):
        scanned(settings)


@pytest.mark.parametrize(
    "caption",
    ["café, she’s smiling", "à côté, l’été", "ação, coração", "Größe über", "“crème” – a 5×7 print, 20°…"],  # noqa: RUF001
)
def test_windows_1252_caption_is_read_and_reported(settings, photos, caption):
    (photos / "coffee.txt").write_bytes(caption.encode("cp1252"))
    assert item_of(settings, "coffee.jpg", trigger="").caption == caption
    assert "coffee.txt is read as Windows-1252" in messages(settings)


@pytest.mark.parametrize(
    ("caption", "encoding"),
    [
        ("фото", "cp1251"),
        ("a sign that says да in the street", "cp1251"),
        ("ohwx, 一个女孩站在街上", "gbk"),
        ("a photo of 猫 on the table", "shift_jis"),
        ("고양이 사진", "cp949"),
        ("żółta łódź", "cp1250"),
        ("café, she’s smiling", "mac_roman"),  # noqa: RUF001
        ("кот", "utf-16-le"),
        ("猫の写真", "utf-16-be"),
    ],
)
def test_caption_in_other_encoding_is_rejected_by_name(settings, photos, caption, encoding):
    (photos / "coffee.txt").write_bytes(caption.encode(encoding))
    with pytest.raises(UserError, match=r"coffee\.txt.*Save it as UTF-8"):
        scanned(settings)


@given(
    st.text(st.sampled_from("a ×°é♥") | st.characters(exclude_categories=["Cs", "Cf"])),  # noqa: RUF001
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_read_text_file_round_trips_unicode(tmp_path_factory, text, encoding):
    path = tmp_path_factory.getbasetemp() / "unicode.txt"
    path.write_bytes(text.encode(encoding))
    assert read_text_file(path) == (text, False)


@pytest.mark.parametrize(
    ("name", "content", "expected", "expected_in_version_1"),
    [
        ("coffee.txt", "[Trigger] drinks", ["ohwx drinks"], ["ohwx, [Trigger] drinks"]),
        ("coffee.txt", "\x1b[32ma cup\x1b[0m", ["ohwx, a cup"], ["ohwx, \x1b[32ma cup\x1b[0m"]),
        ("coffee.txt", "[name] drinks", ["ohwx drinks"], ["ohwx, [name] drinks"]),
        ("coffee.txt", "一张ohwx的照片", ["一张ohwx的照片"], ["ohwx, 一张ohwx的照片"]),
        ("metadata.jsonl", '{"file_name": "coffee.jpg", "text": NaN}', ["ohwx"], ["ohwx, nan"]),
        ("metadata.csv", "file_name,text\ncoffee.jpg,#N/A", ["ohwx"], ["ohwx, #N/A"]),
        (
            "metadata.jsonl",
            '{"file_name": "coffee.jpg", "tags": ["cup", "red"]}',
            ["ohwx, cup, red"],
            ["ohwx, cup", "ohwx, red"],
        ),
    ],
)
def test_caption_rules_follow_dataset_version(settings, photos, name, content, expected, expected_in_version_1):
    (photos / "coffee.txt").unlink()
    (photos / name).write_text(content, encoding="utf-8")
    assert list(item_of(settings, "coffee.jpg").captions) == expected
    assert list(item_of(settings, "coffee.jpg", dataset_version=1).captions) == expected_in_version_1


def test_control_character_is_rejected_except_in_version_1(settings, photos):
    (photos / "coffee.txt").write_text("a cup\x08")
    assert item_of(settings, "coffee.jpg", dataset_version=1).caption == "ohwx, a cup\x08"
    with pytest.raises(UserError, match=r"coffee\.txt is not plain text"):
        scanned(settings)


@pytest.mark.parametrize("captions", [['"a cup', 'a ruler of 12"'], ['"OPEN" on a sign', "a rocket"]])
def test_stray_quote_in_tsv_keeps_both_rows(tmp_path, captions):
    (tmp_path / "captions.tsv").write_text(f"file_name\ttext\na.jpg\t{captions[0]}\nb.jpg\t{captions[1]}\n")
    assert [row.captions[0] for row in read_table(tmp_path / "captions.tsv").rows] == captions


def test_missing_values_in_mask_and_repeats_columns_are_empty(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"file_name": "a.jpg", "text": "a cup", "mask": NaN, "repeats": NaN}')
    (row,) = read_table(tmp_path / "rows.jsonl").rows
    assert (row.mask, row.repeats) == ("", 1)


def test_oversized_table_is_rejected_before_parsing(tmp_path):
    with (tmp_path / "rows.json").open("wb") as file:
        file.truncate(99_000_000)
    with pytest.raises(UserError, match=r"rows\.json is larger than the limit of 64 MiB"):
        read_table(tmp_path / "rows.json")
