"""`samples`, and other files of a model's folder, as people save them."""

import pytest

import ortserve
from ortserve.builder.labelled_samples import label_numbers
from ortserve.builder.sample_media import sample_images
from ortserve.builder.samples import _texts
from ortserve.config.discovery import Selection
from ortserve.errors import ConfigError, SourceError
from tests.support import tiny
from tests.support.pictures import picture

pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", '\ufeffLabel,Text\r\n1,"good, very"\r\n,\r\n\r\n0,bad\r\n'),
        ("a.CSV", "text;label\ngood, very;1\nbad;0"),
        ("a.tsv", "sentence\tlabel\ngood, very\t1\nbad\t0\n"),
        ("a.jsonl", '{"text": "good, very", "label": 1}\n\n"bad"\n'),
        ("a.txt", "good, very\r\n\r\nbad"),
    ],
)
def test_only_the_texts_of_a_table_are_samples(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert sorted(_texts(tmp_path / name)) == ["bad", "good, very"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("good,1\nbad,0", "Name that column `text`"),
        ("text,label\ngood,1\nbad, very,0", "line 3 .* has 3 fields"),
        ('text,label\n"so" good,1', "line 2 .* written twice"),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, content, cause):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(SourceError, match=cause):
        _texts(tmp_path / "a.csv")


@pytest.mark.parametrize("bad", ["[1, 2]", "[1, 2,"])
def test_a_bad_row_is_named_by_its_line(tmp_path, bad):
    tiny.write_model(tiny.save_scaler(tmp_path / "m.onnx").parent, "source: m.onnx\nsamples: rows.jsonl")
    (tmp_path / "rows.jsonl").write_text(f"[1, 2, 3]\n\n[4, 5, 6]\n{bad}\n")
    with pytest.raises(SourceError, match="line 4 "):
        ortserve.load(tmp_path, provider="cpu")


def test_a_text_file_that_starts_like_an_image_is_not_one(tmp_path):
    picture().save(tmp_path / "car.png")
    (tmp_path / "labels.txt").write_text("BMW\nAudi\nGIF89a\n" * 10)
    assert len(list(sample_images(tmp_path))) == 1


def test_hooks_are_found_in_any_letter_case(tmp_path):
    tiny.save_scaler(tmp_path / "m.onnx")
    tiny.write_model(tmp_path, "source: m.onnx", Hooks="def decode(row): return row.sum()")
    with ortserve.load(tmp_path, provider="cpu") as model:
        assert model.predict([[1, 2, 3]]) == [12]


def test_a_tab_in_yaml_is_named(tmp_path):
    tiny.write_model(tmp_path, "source: m.onnx\nbatching:\n\tmax_size: 2")
    with pytest.raises(ConfigError, match=r"(?s)(?=.*line 3)(?=.* tab)"):
        Selection([str(tmp_path)]).entries()


def test_labels_that_differ_only_in_a_sign_or_in_case_stay_apart():
    number_of = label_numbers(["-1", "1", "A-", "A", "a", "sea lion", "tabby, tabby cat"])
    assert list(map(number_of, (-1, 1, "a-", "A", "a", "Sea-Lion", "tabby", "other"))) == [0, 1, 2, 3, 4, 5, 6, None]
