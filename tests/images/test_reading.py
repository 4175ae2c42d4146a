"""An image reads alike however it was saved or laid out, and a bad one is refused by name."""

import base64
import io
import json
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from eagle.conversations import images
from eagle.conversations.image_parts import sources_in
from eagle.conversations.images import ImageSource, data_url
from eagle.errors import BadImage, EagleError
from eagle.text.prompt_images import PromptImage, cache_keys, image_across, text_positions
from tests.images.vision_models import asking, picture
from tests.support import ROOT, write_lines
from tests.test_inputs import questions_in

Turn = Image.Transpose
# A camera stores the picture turned in this way, and records the orientation that undoes it.
STORED_TURNS = {
    2: Turn.FLIP_LEFT_RIGHT,
    3: Turn.ROTATE_180,
    4: Turn.FLIP_TOP_BOTTOM,
    5: Turn.TRANSPOSE,
    6: Turn.ROTATE_90,
    7: Turn.TRANSVERSE,
    8: Turn.ROTATE_270,
}


def file_of(image, image_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def turned_file(image, orientation, image_format="PNG", **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return file_of(image.transpose(STORED_TURNS[orientation]), image_format, exif=exif, **options)


def pixels_of(file):
    Path("image").write_bytes(file)
    return np.asarray(ImageSource(str(Path("image").absolute()), "image").pixels(), dtype=int)


def blank_png(width, height):
    """Return a whole and valid PNG of one bit a pixel, without ever holding its pixels."""

    def chunk(kind, data):
        checksum = struct.pack(">I", zlib.crc32(kind + data))
        return struct.pack(">I", len(data)) + kind + data + checksum

    compressor = zlib.compressobj(1)
    row = bytes(1 + (width + 7) // 8)
    rows = b"".join(compressor.compress(row) for _ in range(height)) + compressor.flush()
    header = struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("orientation", STORED_TURNS)
@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "WEBP", "JPEG", "AVIF"])
def test_an_image_is_turned_upright(orientation, image_format):
    exact = {"WEBP": {"lossless": True}, "JPEG": {"quality": 100, "subsampling": 0}}
    exact["AVIF"] = {"quality": 100, "subsampling": "4:4:4"}
    file = turned_file(picture(0), orientation, image_format, **exact.get(image_format, {}))
    tolerance = 5 if image_format in ("JPEG", "AVIF") else 0
    assert abs(pixels_of(file) - np.asarray(picture(0))).max() <= tolerance


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [
        ("RGBA", "PNG"),
        ("RGBA", "TIFF"),
        ("CMYK", "TIFF"),
        ("P", "PNG"),
        ("P", "GIF"),
        ("RGB", "BMP"),
    ],
)
def test_any_mode_gives_the_same_pixels(mode, image_format):
    image = picture(0).quantize(64) if mode == "P" else picture(0).convert(mode)
    assert (pixels_of(file_of(image, image_format)) == np.asarray(picture(0))).all()


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_sixteen_bits_of_grey_are_scaled_and_not_clipped(image_format):
    grey = np.asarray(picture(0).convert("L"))
    file = file_of(Image.fromarray(grey.astype(np.uint16) * 257), image_format)
    assert (pixels_of(file) == grey[..., None]).all()


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_transparent_is_white(mode):
    options = {"transparency": 0} if mode == "P" else {}
    assert (pixels_of(file_of(Image.new(mode, (4, 4)), **options)) == 255).all()


def test_a_phones_file_with_a_second_picture_gives_the_first():
    file = file_of(Image.new("RGB", (8, 8)), "MPO", save_all=True, append_images=[picture(0)])
    assert pixels_of(file).shape == (8, 8, 3)


def test_a_huge_image_is_halved_and_still_turned_upright(monkeypatch):
    monkeypatch.setattr(images, "_MAX_UNREDUCED_PIXELS", 1000)
    assert pixels_of(file_of(Image.new("I;16", (100, 70)))).shape == (35, 50, 3)
    for image_format in ("JPEG", "PNG", "TIFF"):
        assert pixels_of(turned_file(picture(0), 6, image_format)).shape == (35, 50, 3)


BAD_FILES = {
    "is not a JPEG": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n",
    "Videos are not": b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom",
    "is damaged": file_of(picture(0), "JPEG")[:-300],
    "several frames": file_of(picture(0), "GIF", save_all=True, append_images=[picture(1)]),
    "32-bit pixels": file_of(picture(0).convert("F"), "TIFF"),
    "range is not known": file_of(picture(0).convert("I"), "TIFF"),
    "has over 210,000,000 pixels": blank_png(21_001, 10_000),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(vision, cause):
    Path("holiday.jpg").write_bytes(BAD_FILES[cause])
    with pytest.raises(BadImage, match=rf"holiday\.jpg .*{cause}"):
        vision().prompt([asking("What?", str(Path("holiday.jpg").absolute()))])


def test_a_missing_file_a_large_file_and_too_many_images_are_refused(vision, monkeypatch):
    with pytest.raises(BadImage, match=r"/gone\.png: no such file"):
        vision().prompt([asking("What?", str(Path("gone.png").absolute()))])
    with pytest.raises(EagleError, match="has 65 images, but the limit is 64"):
        vision().prompt([asking("What?", *[picture(0)] * 65)])
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", 100)
    with pytest.raises(BadImage, match="image 2 is over the limit"):
        vision().prompt([asking("What?", picture(0), data_url(file_of(picture(0))))])


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_billion_pixels_are_refused_under_a_cap_on_memory():
    Path("huge.png").write_bytes(blank_png(40_000, 25_000))
    program = """
import os, resource
from eagle.conversations.images import ImageSource
resource.setrlimit(resource.RLIMIT_AS, (400 * 1024**2, 400 * 1024**2))
ImageSource(os.path.abspath("huge.png"), "huge.png").pixels()
"""
    environment = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, env=environment)
    assert b"BadImage: huge.png has over 210,000,000 pixels" in ended.stderr


@given(st.sampled_from(["PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP"]), st.data())
@pytest.mark.filterwarnings("ignore")
def test_a_file_with_a_wrong_byte_or_no_end_is_read_or_refused(image_format, data):
    file = bytearray(file_of(picture(0, (14, 10)), image_format))
    file[data.draw(st.integers(30, len(file) - 1))] = data.draw(st.integers(0, 255))
    length = data.draw(st.just(len(file)) | st.integers(0, len(file)))
    try:
        outcome = ImageSource(data_url(file[:length]), "it").pixels().mode
    except BadImage as error:
        outcome = str(error)
    assert outcome == "RGB" or outcome.startswith("it ")


def test_faulty_exif_data_does_not_cost_the_image():
    def tag(number, kind, count, value):
        return struct.pack("<HHI", number, kind, count) + value

    orientation = tag(ExifTags.Base.Orientation, 3, 1, struct.pack("<I", 6))
    unit_as_text = tag(ExifTags.Base.ResolutionUnit, 2, 3, b"in\0\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + unit_as_text + bytes(4)
    assert pixels_of(file_of(picture(0), "JPEG", exif=exif)).shape == (100, 70, 3)
    assert pixels_of(file_of(picture(0), "PNG", exif=b"Exif\0\0junk1234")).shape == (70, 100, 3)


def test_an_image_is_turned_only_once_and_an_earlier_one_does_not_change_its_grid(vision):
    tall = turned_file(picture(0, (64, 128)), 6, "JPEG")
    wide = turned_file(picture(0, (128, 64)), 6, "TIFF")
    sources = [data_url(tall), data_url(wide), Image.open(io.BytesIO(tall))]
    prompt = vision("qwen3_vl").prompt([asking("What?", *sources)])
    assert [image.grid for image in prompt.images] == [(1, 8, 4), (1, 4, 8), (1, 8, 4)]
    assert prompt.images[2].source.pixels().size == (64, 128)


def in_message(*parts, **fields):
    content = [*parts, {"type": "text", "text": "What?"}] if parts else "What?"
    return {"messages": [{"role": "user", "content": content, **fields}]}


FILE = file_of(picture(0))
BASE64 = base64.b64encode(FILE).decode()
LAYOUTS = {
    "TRL": in_message({"type": "image"}) | {"images": ["pics/a.png"]},
    "a part's image": in_message({"type": "image", "image": "pics/a.png"}),
    "a part's path": in_message({"type": "image", "path": "pics/a.png"}),
    "a part's url": in_message({"type": "image", "url": data_url(FILE)}),
    "OpenAI": in_message({"type": "image_url", "image_url": {"url": data_url(FILE)}}),
    "Ollama": in_message(images=[BASE64]),
    "LLaVA": {
        "image": "pics/a.png",
        "conversations": [{"from": "human", "value": "<image>\nWhat?"}],
    },
    "LLaVA's questions": {"question_id": 1, "image": "pics/a.png", "text": "What?"},
    "VQA": {"image_path": "pics/a.png", "question": "What?"},
    "MMMU": {"image_1": "pics/a.png", "image_2": None, "question": "<image 1>What?"},
    "turns": {"image": "pics/a.png", "turns": ["What?"]},
    "a name beside a marker": {"imgname": "pics/a.png", "prompt": "<image>\nWhat?"},
    "a prompt too": in_message({"type": "image", "path": "pics/a.png"}) | {"prompt": "What?"},
}


def assert_asks_about_the_picture(question, text="What?"):
    (source,) = sources_in(question.script.messages)
    assert source.pixels().tobytes() == picture(0).tobytes()
    assert question.script.turns == [text]
    assert question.script.messages[0]["content"][0]["type"] == "image"


@pytest.fixture
def folder():
    """A data set's folder, which is not the working directory."""
    Path("set/pics").mkdir(parents=True)
    Path("set/pics/a.png").write_bytes(FILE)
    return Path("set")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_question(folder, layout):
    (question,) = questions_in(write_lines(folder / "q.jsonl", [LAYOUTS[layout]]))
    assert_asks_about_the_picture(question)


def test_a_table_a_parquet_column_and_a_bare_folder(folder):
    import datasets

    (question,) = questions_in(folder)
    assert_asks_about_the_picture(question, "Describe this image.")

    pd.DataFrame([{"image": "pics/a.png", "prompt": "What?"}]).to_csv(folder / "q.csv")
    pd.DataFrame([{"image": FILE, "question": "What?"}]).to_parquet(folder / "bytes.parquet")
    hub_set = datasets.Dataset.from_dict({"image": [picture(0)], "question": ["What?"]})
    hub_set.to_parquet(folder / "hub.parquet")
    for name in ("q.csv", "bytes.parquet", "hub.parquet"):
        (question,) = questions_in(folder / name)
        assert_asks_about_the_picture(question)


@pytest.mark.parametrize(
    "row",
    [
        {"image": "a.png", "image_2": "b.png", "prompt": "A"},
        {"image_10": "b.png", "image_9": "a.png", "prompt": "A"},
        in_message({"type": "image", "index": 1}, {"type": "image", "index": 0})
        | {"images": ["b.png", "a.png"]},
    ],
)
def test_numbered_images_come_in_the_order_of_their_numbers(row):
    (question,) = questions_in(write_lines("q.jsonl", [row]))
    assert [Path(each.name).name for each in sources_in(question.messages)] == ["a.png", "b.png"]


def test_a_text_that_names_its_scan_has_no_image():
    (question,) = questions_in(write_lines("q.jsonl", [{"file_name": "a.png", "prompt": "A"}]))
    assert not sources_in(question.messages)


def test_a_folder_as_people_keep_their_photographs(folder):
    (folder / ".thumbnails").mkdir()
    for name in (".thumbnails/a.png", "clip.webm", "IMG_1.HEIC"):
        (folder / name).write_bytes(FILE)
    (folder / "README.md").write_text("My holiday.")
    sources = [sources_in(question.messages)[0] for question in questions_in(folder)]
    assert [Path(source.name).name for source in sources] == ["IMG_1.HEIC", "a.png"]

    (folder / "metadata.csv").write_text("file_name,question\npics/a.png,What?")
    (question,) = questions_in(folder)
    assert_asks_about_the_picture(question)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "https://example.invalid/a.png", "prompt": "A"}, "never fetched"),
        ({"image": "a.png"}, "no prompt"),
        ({"image": "a.png", "text": "A caption."}, "no prompt"),
        (in_message({"type": "video", "path": "a.mp4"}) | {"prompt": "A"}, "videos are not"),
        ({"images": ["a.png", "b.png"], "prompt": "<image> A"}, "2 images, but .* markers for 1"),
        (in_message({"type": "image"}), "names no image"),
        ({"image": "a.png", "video": "a.mp4", "prompt": "A"}, "videos are not supported"),
        ({"image": "data:video/mp4;base64,AAAA", "prompt": "A"}, "videos are not supported"),
    ],
)
def test_a_row_that_cannot_be_meant_is_refused(row, cause):
    Path("q.jsonl").write_text(json.dumps(row))
    with pytest.raises(EagleError, match=f"q.jsonl.*{cause}"):
        questions_in("q.jsonl")


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(1, 4)), max_size=4), st.integers(0, 40))
def test_the_positions_of_a_text_are_either_an_images_or_not(gaps_and_lengths, length):
    spans = []
    for gap, span_length in gaps_and_lengths:
        start = gap + (spans[-1].stop if spans else 0)
        spans.append(PromptImage(None, f"{len(spans):015x}", (7,) * span_length, start=start))

    keys = cache_keys([7] * length, spans)
    assert len(keys) == length
    assert text_positions(length, spans) == [at for at, key in enumerate(keys) if key == 7]
    for at in range(1, length):
        assert bool(image_across(at, spans)) == (keys[at - 1] == keys[at] != 7)
