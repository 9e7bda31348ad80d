"""Every publisher's template as a model that loads."""

import json

from deployments.families import FAMILIES as KNOWN
from deployments.model.templates import read_templates
from deployments.model.tokenizer import TokenizerConfig
from tests.support.models import KIMI, QWEN, load, reference, variant

FAMILIES = {
    "NousResearch--Hermes-3-Llama-3.1-8B": "hermes",
    "Qwen--Qwen2.5-7B-Instruct": "hermes",
    "Qwen--Qwen3-30B-A3B": "qwen3",
    "Qwen--Qwen3-30B-A3B-Thinking-2507": "qwen3",
    "Qwen--Qwen3-4B-Instruct-2507": "hermes",
    "Qwen--Qwen3-Coder-480B-A35B-Instruct": "qwen3_coder",
    "Qwen--Qwen3.5-0.8B": "qwen3_coder",
    "Qwen--Qwen3.5-35B-A3B": "qwen3_coder",
    "deepseek-ai--DeepSeek-R1": "deepseek_r1",
    "deepseek-ai--DeepSeek-R1-Distill-Qwen-14B": "deepseek_r1",
    "deepseek-ai--DeepSeek-V3.1": "deepseek_v31",
    "deepseek-ai--DeepSeek-V3.2": "deepseek_v32",
    "google--gemma-4-31B-it": "gemma4",
    "meta-llama--Llama-3.1-8B-Instruct": "llama3",
    "meta-llama--Llama-3.3-70B-Instruct": "llama3",
    "mistralai--Ministral-3-14B-Reasoning-2512": "mistral",
    "mistralai--Mistral-7B-Instruct-v0.3": "mistral",
    "mistralai--Mistral-Nemo-Instruct-2407": "mistral",
    "mistralai--Mistral-Small-3.2-24B-Instruct-2506": "mistral",
    "moonshotai--Kimi-K2-Instruct": "kimi_k2",
    "moonshotai--Kimi-K2-Thinking": "kimi_k2",
    "moonshotai--Kimi-K2.5": "kimi_k2",
    "openai--gpt-oss-20b": "harmony",
    "zai-org--GLM-4.5": "glm45",
    "zai-org--GLM-4.6": "glm45",
    "zai-org--GLM-4.7-Flash": "glm47",
}


def with_markers(folder, *families, templates=None, named=None, more=()):
    """SmolLM2's vocabulary with made-up tokens for the families' markers, since most real ones are not at hand."""
    tables = [KNOWN[family] for family in families]
    ends = [token for table in tables for token in table.end_tokens]
    markers = [marker for table in tables for marker in table.markers + table.inner_tokens]
    return with_tokens(folder, [*markers, *more], ends, templates, named)


def with_tokens(folder, markers, ends, templates=None, named=None):
    """`ends` are special, and the first is the EOS token. `named` goes into the tokenizer's config."""
    known = load().tokenizer
    markers = dict.fromkeys(marker for marker in (*markers, *ends) if marker not in known.added)
    added = {
        known.size + index: {"content": marker, "special": marker in ends, "normalized": False}
        for index, marker in enumerate(markers)
    }
    config = {"eos_token": (*ends, "<|im_end|>")[0], **(named or {}), "added_tokens_decoder": added}
    config["chat_template"] = [
        {"name": name, "template": text} for name, text in (templates or known_templates()).items()
    ]
    return variant(folder, tokenizer_config=config, special_tokens_map=None, config=None, generation_config=None)


def known_templates():
    return load().templates


def load_published(name, folder):
    source = reference(name)
    templates = read_templates(source)
    if FAMILIES[name] == "harmony":
        return load(source)
    if name.startswith("moonshotai") or (name.startswith("Qwen") and "Qwen3.5" not in name):
        base = reference(KIMI if name.startswith("moonshotai") else QWEN)
        own = source if (source / "tokenizer_config.json").exists() else base
        variant(
            folder, base, chat_template=None, tokenizer_config=json.loads((own / "tokenizer_config.json").read_bytes())
        )
        (folder / "chat_template.jinja").write_text(templates["default"])
        return load(folder)
    return load(with_markers(folder, FAMILIES[name], templates=templates, named=TokenizerConfig(source).named))
