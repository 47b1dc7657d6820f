"""The files beside an export's weights. It may be published, so they hold nothing else of the base's folder."""

import json
import re
import shutil
from pathlib import Path

from engine.core.text_files import read_text
from engine.core.user_code import read_source
from engine.models.policy import Policy
from engine.models.weights.names import Config

GENERATION_FILE = "generation_config.json"
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_CONFIGS = (
    "config.json",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    GENERATION_FILE,
    *_PROCESSOR_FILES,
)
_OF_THE_MODEL = re.compile(
    r"tokenizer\.(jsonl?|model.*)|(vocab|merges)\.(json|txt)|(special_tokens_map|added_tokens|tekken|params)\.json"
    r"|chat_template\.(jinja|json)|.*\.tiktoken|(tiktoken|spiece|sentencepiece.*)\.model|(LICENSE|NOTICE)(\.txt|\.md)?"
)
# How a config names a class of the model's own code, and how that code imports more of it.
_OWN_MODULE = re.compile(r'(?:"|--)(\w+)\.\w+"|^\s*(?:from|import) (?:\. import )?\.?(\w+)', re.MULTILINE)
_DATA_FILE = re.compile(r"""["']([\w.-]+\.(?:jsonl?|txt|model|jinja))["']""")
_LOCAL_PATH = re.compile(r"~?(/[^/\n]+){2,}/?")


def write_companions(policy: Policy, folder: Path) -> None:
    """The base's tokenizer, template, processor and code, set as the run had them. `config.json` must be there."""
    base = policy.folder
    for name in _files_of_the_model(base) - set(_CONFIGS):
        shutil.copyfile(base / name, folder / name)
    for name in _CONFIGS[1:]:
        if (base / name).is_file():
            _write(folder / name, _read(base / name))
    _write(folder / "config.json", _read(folder / "config.json") | _ends(policy))
    write_run_settings(policy, folder)


def write_run_settings(policy: Policy, folder: Path) -> None:
    """Where a reply ends and how images are prepared, in the files that the libraries read them from."""
    base, stops = policy.folder, _stop_texts(policy)
    # transformers takes these from the model's config only where there is no generation config.
    usual = {key: value for key, value in policy.config.items() if key in ("bos_token_id", "pad_token_id")}
    generation = (_read(base / GENERATION_FILE) or usual) | _ends(policy)
    _write(folder / GENERATION_FILE, generation | ({"stop_strings": stops} if stops else {}))
    of_images, of_processor = policy.backend.image_settings(policy.settings)
    if of_images or of_processor:
        images, processor = (_read(base / name) for name in _PROCESSOR_FILES)
        # Newer checkpoints keep the first of these files inside the second.
        if "image_processor" in processor:
            processor["image_processor"] |= of_images
        if images or "image_processor" not in processor:
            images |= of_images
        for name, config in zip(_PROCESSOR_FILES, (images, processor | of_processor), strict=True):
            if config:
                _write(folder / name, config)


def _stop_texts(policy: Policy) -> list[str]:
    sampling = policy.settings.method.sampling
    return list(sampling.stop) if sampling else []


def end_tokens(policy: Policy) -> list[int]:
    """With any special token that `method.stop` names."""
    added, stops = policy.chat.tokenizer.added_tokens_decoder.items(), _stop_texts(policy)
    return sorted(policy.chat.end_tokens | {token for token, each in added if each.special and each.content in stops})


def _ends(policy: Policy) -> Config:
    ends = end_tokens(policy)
    return {"eos_token_id": ends if len(ends) > 1 else ends[0]} if ends else {}


def _files_of_the_model(base: Path) -> set[str]:
    """Those that the libraries read, the code that the configs name, and whatever that code names in turn."""
    there = {file.name for file in base.iterdir() if file.is_file()}
    kept = set(filter(_OF_THE_MODEL.fullmatch, there))
    unread = list(there.intersection(_CONFIGS))
    while unread:
        text = read_source(base / (name := unread.pop()))
        named = {f"{of_config or imported}.py" for of_config, imported in _OWN_MODULE.findall(text)}
        named |= set(_DATA_FILE.findall(text)) if name.endswith(".py") else set()
        unread += [each for each in named & there - kept if each.endswith(".py")]
        kept |= named & there
    return {name for name in kept if ".safetensors" not in name}


def _read(file: Path) -> Config:
    """As the libraries do, it passes over a damaged `generation_config.json`."""
    try:
        return dict(json.loads(read_text(file))) if file.is_file() else {}
    except ValueError:
        return {}


def _write(file: Path, config: Config) -> None:
    file.write_text(json.dumps(_without_paths(config), indent=2) + "\n")


def _without_paths(config: Config) -> Config:
    """transformers records where a model and its files were loaded from."""
    kept = {}
    for key, value in config.items():
        is_path = isinstance(value, str) and key not in ("content", "chat_template") and _LOCAL_PATH.fullmatch(value)
        if not (is_path or key.endswith("name_or_path")):
            kept[key] = _without_paths(value) if isinstance(value, dict) else value
    return kept
