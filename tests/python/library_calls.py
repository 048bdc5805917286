"""A usual call of each published library. Run as `library_calls.py ENGINE CALL`, it writes ENGINE-CALL.npz.

ENGINE is onnxruntime, rabbet, or rabbet-alone, for which the real package cannot be imported.
"""

import sys
from pathlib import Path

import numpy as np

SENTENCES = [
    "A cat sat on the mat.",
    "The kitten is lying on a rug.",
    "Interest rates rose again in the third quarter.",
]


def encoder():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", "*.txt", "onnx/model.onnx"]))


def flat_encoder(folder):
    """With the model beside the tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    source = encoder()
    for path in [*source.glob("*.*"), source / "onnx/model.onnx"]:
        if not (folder / path.name).exists():
            (folder / path.name).symlink_to(path.resolve())
    return folder


def speech():
    """Piper's two sentences on onnxruntime, at 16 kHz, each between two silences."""
    from scipy.signal import resample_poly

    spoken, pause = np.load("onnxruntime-piper.npz"), np.zeros(12_000)
    first, second = (resample_poly(spoken[name], 320, 441) for name in ("sentence 0", "sentence 1"))
    return np.concatenate([pause, first, pause, second, pause]).astype(np.float32)


def optimum():
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    folder = flat_encoder(Path("encoder"))
    model = ORTModelForFeatureExtraction.from_pretrained(folder)
    tokens = AutoTokenizer.from_pretrained(folder)(SENTENCES, padding=True, return_tensors="pt")
    plain = model(**tokens).last_hidden_state
    model.use_io_binding = True
    return {"plain": plain} | {f"bound {run}": model(**tokens).last_hidden_state for run in range(3)}


def optimum_decoder():
    """Its cache goes from step to step through an IOBinding. The first engine to come exports the model."""
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    name = "distilbert/distilgpt2"
    if not Path("decoder").exists():
        ORTModelForCausalLM.from_pretrained(name, export=True).save_pretrained("decoder")
    model = ORTModelForCausalLM.from_pretrained("decoder", use_io_binding=True)
    prompt = AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
    made = model.generate(**prompt, max_new_tokens=8, output_logits=True, return_dict_in_generate=True)
    return {"tokens": made.sequences, "logits": np.stack(made.logits)}


def sentence_transformers():
    from sentence_transformers import SentenceTransformer

    return {"embeddings": SentenceTransformer(str(flat_encoder(Path("encoder"))), backend="onnx").encode(SENTENCES)}


def fastembed():
    from fastembed import TextEmbedding

    folder = str(flat_encoder(Path("encoder")))
    model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=folder, cache_dir="fastembed")
    return {"embeddings": np.stack(list(model.embed(SENTENCES)))}


def chromadb():
    from chromadb import EphemeralClient, Settings
    from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2

    ONNXMiniLM_L6_V2.DOWNLOAD_PATH = flat_encoder(Path("chroma/onnx")).parent
    collection = EphemeralClient(Settings(anonymized_telemetry=False)).create_collection("sentences")
    collection.add(ids=["cat", "kitten", "rates"], documents=SENTENCES)
    found = collection.query(query_texts=["What did the central bank do?"], n_results=3)
    return {"ids": found["ids"], "distances": found["distances"]}


def piper():
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", file) for file in (name, f"{name}.json")))
    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    sentences = voice.synthesize("Good morning to you all. The train leaves at nine.", without_noise)
    return {f"sentence {index}": chunk.audio_float_array for index, chunk in enumerate(sentences)}


def silero_vad():
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, audio = load_silero_vad(onnx=True), torch.from_numpy(speech())
    spans = [(span["start"], span["end"]) for span in get_speech_timestamps(audio, model)]
    return {"spans": spans, "chances": model.audio_forward(audio, 16_000)}


def faster_whisper():
    from faster_whisper.vad import VadOptions, get_speech_timestamps, get_vad_model

    audio = speech()
    spans = get_speech_timestamps(audio, VadOptions(min_silence_duration_ms=300, speech_pad_ms=30))
    chances = get_vad_model()(audio[: len(audio) // 512 * 512])
    return {"spans": [(span["start"], span["end"]) for span in spans], "chances": chances}


def rapidocr():
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    bundled = Path(sys.modules["rapidocr"].__file__).with_name("models")
    paths = {f"{part}.model_path": str(*bundled.glob(f"*_{part.lower()}_*.onnx")) for part in ("Det", "Cls", "Rec")}
    picture = Image.new("RGB", (480, 320), "white")
    for row, line in enumerate(["Platform 9", "Departure 14:35"]):
        ImageDraw.Draw(picture).text((30, 60 + 110 * row), line, "black", ImageFont.load_default(48))
    read = RapidOCR(params=paths)(picture)
    return {"lines": read.txts, "boxes": read.boxes, "scores": read.scores}


def magika():
    from magika import Magika

    root = Path(__file__).parents[2]
    files = [root / name for name in ("README.md", "dev", "python/src/call.cpp", "tests/python/conftest.py")]
    found = Magika().identify_paths(files)
    return {"labels": [str(one.output.label) for one in found], "scores": [one.score for one in found]}


def nudenet():
    from nudenet import NudeDetector
    from skimage.data import astronaut

    found = NudeDetector().detect(astronaut()[..., ::-1].copy())
    return {key: [one[key] for one in found] for key in ("class", "score", "box")}


def count_calls(kind, calls):
    original = kind.__call__

    def counted(*arguments, **named):
        calls.append(kind)
        return original(*arguments, **named)

    kind.__call__ = counted


def main(engine, call):
    calls = []
    if engine == "onnxruntime":
        import onnxruntime

        onnxruntime.disable_telemetry_events()
    else:
        import rabbet

        if engine == "rabbet-alone":
            sys.modules["onnxruntime"] = None
        rabbet.replace_onnxruntime()
        count_calls(rabbet.Model, calls)
    results = {name: np.asarray(value) for name, value in globals()[call]().items()}
    has_real = "onnxruntime_pybind11_state" in Path("/proc/self/maps").read_text()
    assert (has_real, bool(calls)) == (engine == "onnxruntime", engine != "onnxruntime"), "the wrong engine ran"
    np.savez(f"{engine}-{call}.npz", **results)


if __name__ == "__main__":
    main(*sys.argv[1:])
