"""What an image model receives. Pillow decodes and resizes the same files."""

import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from onnx_models import identity, model, node, port

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
ORIENTATION = 0x112


def photo(width=37, height=22):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def resized(image, width, height, resample=Image.Resampling.BILINEAR):
    """[height, width, 3] from 0 to 255. Each channel is resized as floats, so that nothing is rounded."""
    channels = [np.asarray(band.convert("F").resize((width, height), resample)) for band in image.split()]
    return np.stack(channels, axis=-1).clip(0, 255)


def png(width, height, depth, color_type, rows, interlace=0):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, depth, color_type, 0, 0, interlace)
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")


@pytest.fixture
def decode(save, outputs_of):
    """The pixels of a file that should be so high and wide, through a model that takes them as they are."""

    def run(path, height=22, width=37):
        return outputs_of(save("m.onnx", identity([height, width, 3], np.uint8)), path, "--crop", 1)[0].astype(int)

    return run


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.jpg", "RGB", {}),
        ("a.jpg", "RGB", {"progressive": True}),
        ("a.jpg", "RGB", {"subsampling": 0, "keep_rgb": True}),
        ("a.jpg", "L", {}),
        ("a.jpg", "CMYK", {}),
        ("a.png", "RGB", {}),
        ("a.png", "RGBA", {}),
        ("a.png", "L", {}),
        ("a.png", "LA", {}),
        ("a.png", "1", {}),
        ("a.png", "P", {}),
        ("a.png", "P", {"transparency": 3}),
        ("png-in-disguise.jpg", "RGB", {"format": "PNG"}),
    ],
)
def test_every_kind_decodes_to_rgb(save, decode, name, mode, options):
    image = photo().convert(mode)
    if mode in ("RGBA", "CMYK"):
        image = Image.merge(mode, [*image.split()[:3], photo().convert("L")])
    path = save(name, image, **options)
    with Image.open(path) as stored:
        np.testing.assert_allclose(decode(path), stored.convert("RGB"), atol=1 if stored.format == "JPEG" else 0)


@pytest.mark.parametrize(("color_type", "channels"), [(0, 1), (2, 3), (6, 4)])
def test_16_bit_png(save, decode, color_type, channels):
    deep = np.random.default_rng(0).integers(0, 65536, (22, 37, channels)).astype(">u2")
    got = decode(save("a.png", png(37, 22, 16, color_type, [row.tobytes() for row in deep])))
    np.testing.assert_array_equal(got, np.broadcast_to(np.round(deep[..., :3] / 257), got.shape))


def test_interlaced_png(save, decode):
    pixels = np.asarray(photo())
    passes = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
    rows = [row.tobytes() for y, x, down, across in passes for row in pixels[y::down, x::across]]
    np.testing.assert_array_equal(decode(save("a.png", png(37, 22, 8, 2, rows, interlace=1))), pixels)


@pytest.mark.parametrize("code", range(10))
@pytest.mark.parametrize(("name", "byte_order"), [("a.jpg", ">"), ("a.png", "<")])
def test_exif_turns_it_upright(save, decode, name, byte_order, code):
    exif = Image.Exif()
    exif.endian = byte_order
    exif.update({0x10F: "A camera", ORIENTATION: code})
    path = save(name, photo(), exif=exif)
    with Image.open(path) as stored:
        expected = np.asarray(ImageOps.exif_transpose(stored))
    np.testing.assert_allclose(decode(path, *expected.shape[:2]), expected, atol=1)


@pytest.mark.parametrize(
    ("size", "scaled", "corner"),
    [((640, 480), (341, 256), (58, 16)), ((333, 1000), (256, 768), (16, 272)), ((30, 20), (384, 256), (80, 16))],
)
def test_the_default_is_imagenet(save, outputs_of, size, scaled, corner):
    image = photo(*size)
    (got,) = outputs_of(save("m.onnx", identity(["n", 3, "h", "w"])), save("a.png", image))
    middle = resized(image, *scaled)[corner[1] : corner[1] + 224, corner[0] : corner[0] + 224]
    np.testing.assert_allclose(got, ((middle / 255 - MEAN) / STD).transpose(2, 0, 1)[None], atol=1e-4)


@pytest.mark.parametrize(
    ("flag", "resample"),
    [("nearest", Image.Resampling.NEAREST), ("linear", Image.Resampling.BILINEAR), ("cubic", Image.Resampling.BICUBIC)],
)
def test_flags_on_a_channels_last_model(save, outputs_of, flag, resample):
    flags = f"--size 9x50 --stretch --crop 1 --resample {flag} --bgr --white 255 --mean 100,110,120 --std 2".split()
    (got,) = outputs_of(save("m.onnx", identity([1, "h", "w", 3])), *flags, save("a.png", photo(37, 23)))
    expected = (resized(photo(37, 23), 50, 9, resample)[..., ::-1] - [100, 110, 120]) / 2
    np.testing.assert_allclose(got[0], expected, atol=1e-3)


def test_a_free_axis_before_a_fixed_size_is_a_batch_of_gray_images(rabbet, save, outputs_of):
    gray, flags = save("m.onnx", identity(["n", 22, 37])), ["--crop", 1, "--mean", 0, "--std", 1]
    paths = [save(f"in/{name}.png", photo()) for name in "ab"]
    (got,) = outputs_of(gray, *paths, *flags)
    np.testing.assert_allclose(got, [np.asarray(photo().convert("F")) / 255] * 2, atol=1e-5)
    lines = rabbet.succeeds("run", gray, paths[0].parent, *flags, "--format", "jsonl").splitlines()
    assert [np.size(*json.loads(line)["outputs"].values()) for line in lines] == [22 * 37] * 2


def test_a_fixed_batch_leaves_one_value_an_image(save, outputs_of):
    brightest = model([node("ReduceMax", "x", axes=[1, 2, 3], keepdims=0)], [port("x", [4, 3, 22, 37])], opset=17)
    paths = [save(f"{level}.png", Image.new("RGB", (37, 22), (level, 0, 0))) for level in (10, 20)]
    (got,) = outputs_of(save("m.onnx", brightest), *paths, "--white", 255, "--mean", 0, "--std", 1)
    np.testing.assert_allclose(got, [10, 20], atol=1e-3)


def test_a_gray_model(save, outputs_of):
    path = save("a.png", photo())
    (got,) = outputs_of(save("m.onnx", identity([1, 1, 22, 37])), path, "--crop", 1, "--mean", -1, "--std", 1)
    np.testing.assert_allclose(got[0, 0], np.asarray(photo().convert("F")) / 255 + 1, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "flags", "message"),
    [
        ([1, 784], "", "an image needs"),
        ([1, 4, 8, 8], "", "1 or 3 channels"),
        ([1, 3, 8, 8], "--size 9", "--size 9x9 does not fit"),
        ([1, 3, 8, 8], "--mean 1,2", "the mean has 2 numbers"),
        ([1, 3, 8, 8], "--std 1,0,1", "must not be zero"),
        ([1, 3, 8, 8], "--crop 87.5", "the crop must lie between"),
        ([1, 3, 8, 8], "--max-image-pixels 800", "has 37x22 pixels, more than 800"),
    ],
)
def test_what_does_not_fit_is_refused(rabbet, save, shape, flags, message):
    assert message in rabbet.refuses("run", save("m.onnx", identity(shape)), save("a.png", photo()), *flags.split())


@pytest.mark.parametrize(("name", "options"), [("a.jpg", {}), ("a.jpg", {"progressive": True}), ("a.png", {})])
@pytest.mark.parametrize("share", [0.02, 0.5, 0.9])
def test_half_a_download_is_refused(rabbet, save, name, options, share):
    whole = save(name, photo(100, 100), **options).read_bytes()
    path = save(name, whole[: int(share * len(whole))])
    assert rabbet.refuses("run", save("m.onnx", identity()), path).startswith(f"rabbet: {path}: ")


def test_a_jpeg_without_its_end_marker_is_whole(save, decode):
    whole = save("a.jpg", photo())
    np.testing.assert_array_equal(decode(save("b.jpg", whole.read_bytes()[:-2])), decode(whole))


def test_a_jpeg_cut_between_the_scans_of_its_channels_is_refused(rabbet, save, decode):
    def segment(marker, *data):
        return struct.pack(">BBH", 0xFF, marker, len(data) + 2) + bytes(data)

    # One flat block a channel: each Huffman table has a single code, for zero.
    head = b"\xff\xd8" + segment(0xDB, 0, *[1] * 64) + segment(0xC0, 8, 0, 8, 0, 8, 3, 1, 17, 0, 2, 17, 0, 3, 17, 0)
    head += b"".join(segment(0xC4, table, 1, *[0] * 16) for table in (0x00, 0x10))
    scans = [segment(0xDA, 1, channel, 0, 0, 63, 0) + b"\x3f" for channel in (1, 2, 3)]
    assert (decode(save("a.jpg", head + b"".join(scans) + b"\xff\xd9"), 8, 8) == 128).all()
    assert "Premature end" in rabbet.refuses("run", save("m.onnx", identity()), save("b.jpg", head + scans[0]))


def test_other_files_are_named(rabbet, save):
    line = ["run", save("m.onnx", identity())]
    assert "is a WebP image, not a JPEG or PNG" in rabbet.refuses(*line, save("a.jpg", photo(), format="WEBP"))
    assert "too small to hold 16000x16000" in rabbet.refuses(*line, save("a.png", png(16000, 16000, 8, 2, [b""])))
