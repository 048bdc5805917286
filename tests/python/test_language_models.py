"""Published language models, against onnxruntime and transformers.

RABBET_TEST_DEVICE chooses the device. With RABBET_TEST_SEEDED=1 nothing is downloaded: GPT-2 gets seeded weights, and
the other tests are skipped. torch and transformers are imported late, because the quick suite collects this file.
"""

import os
import warnings

import numpy as np
import onnxruntime
import pytest

import rabbet as rb
from decoder_models import onnxruntimes_loop
from onnx_models import random, relative_error

pytestmark = pytest.mark.slow

SEEDED = os.environ.get("RABBET_TEST_SEEDED") == "1"
SENTENCES = [
    "A cat sleeps on the sofa.",
    "The kitten is napping on a couch, as it does all day.",
    "Interest rates rose.",
]
NEW_TOKENS = 30
DEVICE = os.environ.get("RABBET_TEST_DEVICE", "cpu")


def minilm_file(name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", name)


def minilm_inputs(sentences):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(minilm_file("tokenizer.json"))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(sentences)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(each, field) for each in encodings]) for name, field in fields.items()}


@pytest.mark.skipif(SEEDED, reason="needs a download")
def test_minilm_gives_onnxruntimes_embeddings(save, outputs_of):
    path, inputs = minilm_file("onnx/model.onnx"), minilm_inputs(SENTENCES)
    (expected,) = onnxruntime.InferenceSession(path).run(None, inputs)
    files = [f"{name}={save(f'{name}.npy', value)}" for name, value in inputs.items()]
    (states,) = outputs_of(path, *files)
    assert relative_error(states, expected) < 1e-4

    def embeddings(tokens):
        sums = (tokens * inputs["attention_mask"][..., None]).sum(axis=1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    cat, kitten, rates = embeddings(states)
    assert cat @ kitten > 0.5 > cat @ rates
    (narrow,) = outputs_of(path, *files, "--precision", "f16")
    assert (embeddings(narrow) * embeddings(expected)).sum(axis=1).min() > 0.9999


@pytest.mark.skipif(SEEDED, reason="needs a download")
def test_int8_minilm_is_as_close_to_its_float_model_as_in_onnxruntime():
    path = minilm_file("onnx/model_quantized.onnx")
    floats, peer = (onnxruntime.InferenceSession(each) for each in (minilm_file("onnx/model.onnx"), path))
    model = rb.load(path, device=DEVICE, tune="off")
    # A last bit can change a code, and with it the rounding in every later layer. So one call's errors can differ
    # by a tenth either way, and only those of many are alike.
    ours = theirs = 0.0
    for seed in range(24):
        words = np.random.default_rng(seed).permutation(" ".join(SENTENCES).split())
        inputs = minilm_inputs([" ".join(words), " ".join(words[:9])])
        (expected,) = floats.run(None, inputs)
        ours += np.linalg.norm(np.asarray(model(**inputs)) - expected)
        theirs += np.linalg.norm(peer.run(None, inputs)[0] - expected)
    assert ours < 1.03 * theirs
    assert "i8[384,1536]" in str(model.explain(**inputs))


def gpt2_and_prompt():
    import torch
    import transformers

    if SEEDED:
        torch.manual_seed(0)
        # At the usual scale an untrained model only repeats its last token, whatever the cache holds.
        config = transformers.GPT2Config(n_layer=4, n_embd=256, n_head=4, initializer_range=0.1)
        return transformers.GPT2LMHeadModel(config).eval(), torch.randint(50000, (1, 7))
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    prompt = torch.tensor([tokenizer.encode("The history of the steam engine begins").ids])
    return transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2").eval(), prompt


def empty_cache(config, length=0):
    shape = (1, config.n_head, length, config.n_embd // config.n_head)
    return [np.zeros(shape, np.float32) for _ in range(2 * config.n_layer)]


def export_with_cache(model, path):
    """From tokens, a mask, positions and each layer's keys and values to logits and the longer keys and values."""
    import torch
    import transformers

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, tokens, mask, positions, *past):
            cache = transformers.DynamicCache()
            for layer in range(len(past) // 2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            logits = self.model(tokens, past_key_values=cache, attention_mask=mask, position_ids=positions).logits
            return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    past = [torch.from_numpy(part) for part in empty_cache(model.config, 2)]
    example = (torch.tensor([[1, 2, 3]]), torch.ones(1, 5, dtype=torch.long), torch.tensor([[2, 3, 4]]), *past)
    free = {"tokens": {1: "new"}, "mask": {1: "all"}, "positions": {1: "new"}}
    free |= {f"past_{index}": {2: "old"} for index in range(len(past))}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Step().eval(), example, path, input_names=list(free), dynamic_axes=free, opset_version=17, dynamo=False
        )


def test_gpt2_with_a_cache_gives_transformers_tokens(save, outputs_of, tmp_path):
    model, prompt = gpt2_and_prompt()
    model.requires_grad_(False).generation_config.eos_token_id = None
    (expected,) = model.generate(prompt, do_sample=False, max_new_tokens=NEW_TOKENS).tolist()
    assert len(set(expected[-NEW_TOKENS:])) > 5, "a text that only repeats itself would hide a broken cache"
    export_with_cache(model, tmp_path / "gpt2.onnx")

    (tokens,) = prompt.tolist()
    generated = rb.load(tmp_path / "gpt2.onnx", device=DEVICE, tune="off").generate(tokens, max_new_tokens=NEW_TOKENS)
    assert tokens + generated.tolist()[0] == expected
    cache = empty_cache(model.config)
    for _ in range(NEW_TOKENS):
        cached = cache[0].shape[2]
        inputs = [np.array([part]) for part in (tokens[cached:], [1] * len(tokens), range(cached, len(tokens)))]
        files = [save(f"{index}.npy", value) for index, value in enumerate(inputs + cache)]
        logits, *cache = outputs_of(tmp_path / "gpt2.onnx", *files)
        tokens.append(int(logits[0, -1].argmax()))
    assert tokens == expected


@pytest.mark.skipif(SEEDED, reason="needs a download")
def test_whisper_gives_onnxruntimes_tokens():
    from huggingface_hub import hf_hub_download

    encoder, decoder = (
        hf_hub_download("Xenova/whisper-tiny", f"onnx/{part}.onnx")
        for part in ("encoder_model", "decoder_model_merged")
    )
    features, start = random(1, 80, 3000) / 3, np.array([[50258, 50259, 50359, 50363]])
    states = onnxruntime.InferenceSession(encoder).run(None, {"input_features": features})[0]
    expected = onnxruntimes_loop(decoder, encoder_hidden_states=states).greedy(start, NEW_TOKENS)
    states = rb.load(encoder, device=DEVICE, tune="off")(features)[0]
    model = rb.load(decoder, device=DEVICE, tune="off")
    assert model.generate(start, encoder_hidden_states=states, max_new_tokens=NEW_TOKENS).tolist() == [expected]
