"""Chats with a small language model, and prints its answers as they come. Ctrl-D ends the chat.

    pip install tokenizers huggingface_hub
    python examples/chat.py

The model must take its turns in ChatML, as SmolLM2 and Qwen do.
"""

import argparse
import sys
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import rabbet


def files_of(model: str) -> tuple[Path, Path]:
    """The ONNX file and the tokenizer."""
    if Path(model).is_dir():
        return Path(model, "model.onnx"), Path(model, "tokenizer.json")
    from huggingface_hub import snapshot_download

    folder = snapshot_download(model, allow_patterns=["onnx/model.onnx*", "tokenizer.json"])
    return Path(folder, "onnx/model.onnx"), Path(folder, "tokenizer.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "model",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on the Hugging Face hub, or a folder with model.onnx and tokenizer.json",
    )
    parser.add_argument("--temperature", type=float, default=0.3)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    flags = parser.parse_args()

    weights, vocabulary = files_of(flags.model)
    model = rabbet.load(weights, precision="f32" if rabbet.Device().kind == "cpu" else "f16")
    tokenizer = Tokenizer.from_file(str(vocabulary))
    tokenizer.encode_special_tokens = True  # so a marker that the user types stays text
    start, end = (tokenizer.token_to_id(marker) for marker in ("<|im_start|>", "<|im_end|>"))
    if start is None or end is None:
        sys.exit(f"{flags.model} does not take its turns in ChatML")

    def encoded(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    closing = [end, *encoded("\n")]
    history = [start, *encoded("system\nYou are a helpful assistant."), *closing]
    print("> ", end="", flush=True)
    for line in sys.stdin:
        history += [start, *encoded(f"user\n{line.strip()}"), *closing, start, *encoded("assistant\n")]
        pieces = DecodeStream(skip_special_tokens=True)  # holds back the bytes of a character until it is whole
        for step in model.generate_stream(
            history, max_new_tokens=flags.max_new_tokens, temperature=flags.temperature, top_p=0.9, stop_tokens=end
        ):
            if (token := int(step)) != end:
                history.append(token)
                print(pieces.step(tokenizer, token) or "", end="", flush=True)
        history += closing
        print("\n> ", end="", flush=True)
    print()


if __name__ == "__main__":
    try:
        main()
    except rabbet.Error as error:
        sys.exit(str(error))
