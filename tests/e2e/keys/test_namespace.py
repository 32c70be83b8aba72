"""The namespace follows what decides the KV, and nothing else."""

import json
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

from rigs.harness import LINE
from vllm_ascend_cache.adapters.keys import keyed_options, model_files, namespace
from vllm_ascend_cache.storage.fingerprint import FileChanged
from vllm_ascend_cache.upstream import versions

# What 144c3c7 gave for `model`. A failure here means that users' stored entries would no longer be found.
RELEASED = {
    "0.23": "af067c4f274144883d5ba4a057ac201b1585a386cef7b123e3ce25e578e1dfea",
    "0.35": "1b9c9093d6030f0e3c2eedb3c69dd0c940a2765cce06be2e9807fdcb495fa9b8",
}


def save_weights(path, value):
    path.parent.mkdir(exist_ok=True)
    save_file({"weight": torch.full((4,), float(value))}, path)


@pytest.fixture
def model(tmp_path):
    sizes = dict(hidden_size=128, intermediate_size=128, num_hidden_layers=1)
    hf.Qwen3Config(architectures=["Qwen3ForCausalLM"], **sizes).save_pretrained(directory := tmp_path / "model")
    save_weights(directory / "model.safetensors", 1)
    return directory


@pytest.fixture
def configured(configure, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    env = {"DISK_DIR": str(tmp_path / "disk"), "DISK_SIZE": "1 gb"}
    return lambda model, **options: configure(env, model, **{"skip_tokenizer_init": True} | options)[0]


def load(config, subfolder=None):
    """As a worker does, without reading the files."""
    from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader

    loader, files = get_model_loader(config.load_config), {}
    with model_files.noting_loaded_files(files):
        for folder in {None, subfolder} if isinstance(loader, DefaultModelLoader) else ():
            loader._prepare_weights(config.model_config.model, folder, None, True, None)
    return files


@pytest.fixture
def differences(configured):
    """The parts that differ from those of the first call."""
    first = {}

    def compare(model, tensors=(), ranks=1, subfolder=None, repairs=(), **options):
        config = configured(model, **options)
        parts = namespace.describe(config, list(tensors), ranks, load(config, subfolder), repairs)
        return [name for name in parts if parts[name] != first.setdefault(name, parts[name])]

    return compare


@pytest.mark.line(*RELEASED)
def test_a_released_namespace_is_unchanged(configured, model, monkeypatch):
    installed = {package: version.removesuffix(".post1") for package, version in versions.versions().items()}
    monkeypatch.setattr(versions, "versions", lambda: installed)
    config = configured(model)
    assert namespace.namespace_of(namespace.describe(config, [["k", "v"]], 1, load(config))).hex() == RELEASED[LINE]


def test_options_that_change_no_kv_change_no_namespace(differences, model, tmp_path):
    assert differences(model) == []
    assert differences(shutil.copytree(model, tmp_path / "elsewhere"), max_num_seqs=3, max_model_len=512, seed=5) == []
    assert differences(model, load_format="safetensors", trust_remote_code=True, enable_lora=True) == []
    assert differences(model, model_loader_extra_config={"enable_multithread_load": True}) == []
    save_weights(model / "checkpoint-500" / "model.safetensors", 2)
    assert differences(model, additional_config={"enable_kv_nz": False}) == []


def test_options_that_change_the_kv_do(differences, model):
    assert differences(model) == []
    assert differences(model, hf_overrides={"rms_norm_eps": 1e-3}) == ["configuration"]
    assert differences(model, attention_config={"use_non_causal": True}) == ["configuration"]
    assert differences(model, repairs={"YaRN is truncated"}) == ["configuration"]
    assert differences(model, code_revision="other") == ["configuration"]
    assert differences(model, tensors=[["other"]], ranks=2) == ["ranks", "block layout"]


@pytest.mark.parametrize("name", ["model.safetensors", "encoder/model.safetensors"])
def test_weights_that_change_are_noticed_also_while_they_load(differences, configured, model, name):
    save_weights(model / "encoder" / "model.safetensors", 2)
    assert differences(model, subfolder="encoder") == []
    files = load(config := configured(model), "encoder")
    (model / name).unlink()
    save_weights(model / name, 3)
    with pytest.raises(FileChanged, match="while it was loading"):
        namespace.describe(config, [], 1, files)
    assert differences(model, subfolder="encoder") == ["weights"]


def test_a_load_format_that_picks_other_files_does(differences, model):
    torch.save({"weight": torch.zeros(4)}, model / "model.pt")
    assert differences(model) == differences(model, load_format="hf") == []
    assert differences(model, load_format="pt") == ["weights"]


def test_an_index_that_picks_among_the_files_does(differences, model):
    save_weights(model / "other.safetensors", 2)
    index = model / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"weight": "model.safetensors"}}))
    assert differences(model) == []
    index.write_text(json.dumps({"weight_map": {"weight": "other.safetensors"}}))
    assert differences(model) == ["weights"]


def test_a_sharded_loaders_pattern_and_its_files_in_a_subdirectory_do(differences, model):
    def sharded(folder):
        pattern = folder + "/model-rank-{rank}-part-{part}.safetensors"
        return differences(model, load_format="sharded_state", model_loader_extra_config={"pattern": pattern})

    for value, folder in enumerate("ab"):
        save_weights(model / folder / "model-rank-0-part-0.safetensors", value)
    assert [sharded("a"), sharded("a"), sharded("b")] == [[], [], ["weights"]]
    save_weights(model / "a" / "model-rank-0-part-0.safetensors", 5)
    assert sharded("a") == ["weights"]


def test_a_vision_model_with_no_flag_has_nothing_newly_keyed(configured, vision_model):
    assert keyed_options.unusual_for_kv(configured(vision_model, skip_tokenizer_init=False)) == {}


@pytest.mark.line("0.30", "0.35")
def test_media_options_count_where_they_differ_from_what_the_model_gets_with_no_flag(configured, vision_model):
    def keys(**options):
        config = configured(vision_model, skip_tokenizer_init=False, **options)
        return namespace.describe(config, [], 1, load(config)), namespace.processor_namespace(config, 1)

    default = configured(vision_model, skip_tokenizer_init=False).model_config.multimodal_config.mm_device_do_normalize
    plain, pruned = keys(), keys(video_pruning_rate=0.5)
    assert keys(mm_device_do_normalize=default, video_pruning_method="vidcom2") == plain
    assert keys(video_pruning_rate=0.5, video_pruning_method="evs") == pruned
    pairs = [
        (pruned, keys(video_pruning_rate=0.5, video_pruning_method="vidcom2")),
    ]
    if default:
        pairs.append((plain, keys(mm_device_do_normalize=False)))
    else:
        # On 0.30 this model cannot normalise on the device, and vLLM overrules the flag.
        assert LINE == "0.30" and keys(mm_device_do_normalize=True) == plain
    assert all(ours != theirs for pair in pairs for ours, theirs in zip(*pair, strict=True))
