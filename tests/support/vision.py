"""Pictures, and a model of each vision family. Most have their publisher's template on a made-up vocabulary."""

import atexit
import base64
import json
import random
import shutil
import tempfile
from functools import cache
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from deployments.model.files import locate, small_files
from deployments.model.templates import read_templates
from tests.support.models import KIMI, SMOL_VLM, load, reference, variant
from tests.support.published import with_markers
from tests.support.scripted import TEMPLATE, script_file

HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
PROCESSOR_FILES = {
    "qwen": HALF
    | {"size": {"shortest_edge": 65536, "longest_edge": 16777216}, "patch_size": 16, "temporal_patch_size": 2}
    | {"merge_size": 2, "processor_class": "Qwen3VLProcessor", "image_processor_type": "Qwen2VLImageProcessorFast"},
    "kimi": {
        "media_proc_cfg": HALF
        | {"in_patch_limit": 16384, "patch_size": 14, "merge_kernel_size": 2, "patch_limit_on_one_side": 512}
        | {"fixed_output_tokens": None, "in_patch_limit_each_frame": 4096, "in_patch_limit_video": None}
        | {"temporal_merge_kernel_size": 4}
    },
    "gemma4": {"patch_size": 16, "pooling_kernel_size": 3, "max_soft_tokens": 280},
    "pixtral": {"patch_size": 14, "size": {"longest_edge": 1540}},
}
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_PUBLISHED = {
    "qwen": ("Qwen--Qwen3.5-0.8B", "qwen3_coder", "qwen3_5", QWEN_TOKENS),
    "gemma4": ("google--gemma-4-31B-it", "gemma4", "gemma4", ["<|image>", "<|image|>", "<image|>"]),
    "pixtral": (
        "mistralai--Ministral-3-14B-Reasoning-2512",
        "mistral",
        "mistral3",
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
    ),
}
FAMILIES = ["qwen", "kimi", "gemma4", "pixtral", "idefics3"]
SEEING_TEMPLATE = TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if p.type == 'image' else p.text }}{% endfor %}{% endif %}",
)


def _folder():
    folder = tempfile.mkdtemp(prefix="baton-vision-")
    atexit.register(shutil.rmtree, folder)
    return Path(folder)


def add_tower(folder, family, **config):
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR_FILES[family]))
    if config:
        (folder / "config.json").write_text(json.dumps({"vision_config": {"patch_size": 16}} | config))
    return folder


@cache
def folder_of(family):
    if family == "idefics3":
        return small_files(locate(SMOL_VLM, None))
    if family == "kimi":
        return add_tower(variant(_folder(), reference(KIMI)), family)
    name, table, model_type, tokens = _PUBLISHED[family]
    folder = with_markers(_folder(), table, templates=read_templates(reference(name)), more=tokens)
    return add_tower(folder, family, model_type=model_type, spatial_merge_size=2, max_position_embeddings=131072)


@cache
def seeing_folder():
    """Qwen3.5's processor with the tests' own template, so it needs no publisher's file."""
    folder = with_markers(_folder(), "hermes", templates={"default": SEEING_TEMPLATE}, more=QWEN_TOKENS)
    return add_tower(folder, "qwen", model_type="qwen3_5", max_position_embeddings=32768)


@cache
def small_qwen_folder():
    """Qwen3.5's architecture, template and processor at a small size, with no weights."""
    from transformers import Qwen3_5Config

    source = folder_of("qwen")
    added, tokens = load(source).tokenizer.added, json.loads((source / "tokenizer_config.json").read_bytes())
    # Transformers knows only the added tokens that this file lists.
    listed = {token_id: {"content": spelling, "special": True} for spelling, token_id in added.items()}
    tokens["added_tokens_decoder"] = dict(sorted(listed.items())) | {
        int(token_id): token for token_id, token in tokens["added_tokens_decoder"].items()
    }
    folder = variant(_folder(), source, config=None, tokenizer_config=tokens)
    rope = {
        "rope_type": "default",
        "mrope_section": [3, 3, 2],
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
    }
    text = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 4,
        "head_dim": 64,
        "initializer_range": 0.2,
    }
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    Qwen3_5Config(
        architectures=["Qwen3_5ForConditionalGeneration"],
        text_config=text | {"vocab_size": 49216, "max_position_embeddings": 131072, "rope_parameters": rope},
        vision_config={"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64},
        **dict(zip(names, map(added.get, QWEN_TOKENS), strict=True)),
    ).save_pretrained(folder)
    return folder


def seeing_model(**engine_args):
    return load(seeing_folder(), family="qwen3", engine_args={"script": script_file(), **engine_args})


def picture(seed=0, size=(320, 256)):
    """Smooth, with some grain, and different for each seed."""
    chance = np.random.default_rng(seed)
    coarse = Image.fromarray(chance.integers(0, 240, (6, 8, 3), np.uint8)).resize(size, Image.Resampling.BILINEAR)
    return Image.fromarray(np.asarray(coarse) + chance.integers(0, 16, (*size[::-1], 3), np.uint8))


def screenshot(seed):
    """An editor at 1080p: panes, lines of coloured text, and a small photograph."""
    chance, image = random.Random(seed), Image.new("RGB", (1920, 1080), "#1e1e2e")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 300, 1080), "#2a2a3c")
    for top in range(10, 1060, 22):
        for left, most in ((12, 3), (320 + 30 * chance.randrange(4), 16)):
            words = (
                "".join(chance.choices("etaoinshrdlu_()", k=chance.randint(2, 9)))
                for _ in range(chance.randint(1, most))
            )
            draw.text((left, top), " ".join(words), chance.choice(["#cdd6f4", "#89b4fa", "#a6e3a1"]), font_size=15)
    image.paste(picture(seed, (400, 300)), (1480, 60))
    return image


def photograph():
    """The US Navy's public-domain portrait of Grace Hopper, which comes with Matplotlib."""
    from matplotlib import get_data_path

    return (Path(get_data_path()) / "sample_data" / "grace_hopper.jpg").read_bytes()


def saved(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def in_base64(file):
    return base64.b64encode(file if isinstance(file, bytes) else saved(file)).decode()


def data_url(file, media_type="image/png"):
    return f"data:{media_type};base64,{in_base64(file)}"


def image_part(file, **fields):
    """For Chat. `file` is a picture, a file's bytes or a URL."""
    return {"type": "image_url", "image_url": {"url": file if isinstance(file, str) else data_url(file), **fields}}


def input_image(file, **fields):
    return {"type": "input_image", "image_url": file if isinstance(file, str) else data_url(file), **fields}


def image_block(file):
    if isinstance(file, str):
        return {"type": "image", "source": {"type": "url", "url": file}}
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": in_base64(file)}}


def pdf(*pages):
    from matplotlib.backends.backend_pdf import PdfPages
    from matplotlib.figure import Figure

    with PdfPages(file := BytesIO()) as document:
        for text in pages:
            (figure := Figure((4, 1))).text(0.1, 0.5, text)
            document.savefig(figure)
    return file.getvalue()


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}
