"""What counts as a secret, and what only looks like one."""

import argparse
import json

import pytest

from tb_layerview._core.secrets import REMOVED, scrubbed, without_secrets
from tb_layerview._session.arguments import check_config, plain
from tb_layerview._session.found_settings import shareable

LONG = "sesame" + "A1b2" * 8
NAMES = """db_pass pwd passphrase api_keys apiKey APIKEY Authorization cookies private_key clientSecret token
db.password PGPASSWORD AWS_SECRET_ACCESS_KEY X-Api-Key hub_token wandb_key auth credentials bot_token
openai_api_key_2 slack_webhook_url smtp/pass accessToken""".split()  # noqa: SIM905
TEXTS = [
    "postgresql://me:sesame@db:5432/runs",
    "redis://:sesame@db",
    "s3://id:open/sesame@bucket/run",
    "https://sesame@github.com/me/repo",
    "me:sesame@tcp(db:3306)/runs",
    "https://host/data?X-Amz-Credential=sesame&X-Amz-Signature=sesame",
    "https://host/data?sv=2024&sig=sesame",
    "https://host/data?access_token=sesame",
    "https://hooks.slack.com/services/T0/B0/sesame",
    "https://discord.com/api/webhooks/1/sesame",
    "host=db password=sesame user=me",
    "Server=db;Pwd={open sesame};Uid=me",
    "Authorization: Basic sesame",
    "Bearer sesame",
    "Cookie: theme=dark; id=sesame",
    "train.py --lr 0.1 --api-key sesame",
    "--token=sesame",
    "wandb login --relogin sesame0123456789abcdef",
    "--password=open,sesame",
    "curl -u me:sesame host",
    "HF_TOKEN=sesame python train.py",
    '{"db": {"password": "open \\" sesame"}}',
    "Login(user='me', password='open sesame')",
    "Job(api_keys=['one', 'sesame'])",
    "[('password', 'sesame')]",
    "-----BEGIN RSA PRIVATE KEY-----\nsesame\n-----END RSA PRIVATE KEY-----",
    "AKIASESAME0123456789",
    f"eyJhbGciOiJI.{LONG}.c2ln",
    *(start + LONG for start in ("hf_", "sk-", "sk-proj-", "ghp_", "github_pat_", "xoxb-1-", "AIza")),
]
HARMLESS = {
    "tokenizer": "bert-base-uncased",
    "tokenizer_name": "t5-small",
    "max_tokens": 512,
    "eos_token": "endoftext",
    "pad_token": "<pad>",
    "think_token": "<|think|>",
    "additional_special_tokens": ["<extra_id_0>"],
    "eos_token_id": [1, 2],
    "experts_per_token": 2,
    "key_dim": 64,
    "key": 42,
    "num_key_value_heads": 8,
    "sort_key": "length",
    "label_key": "val/top5_accuracy",
    "metric_key_prefix": "eval",
    "keys_to_ignore": ["past_key_values"],
    "target_modules": ["key", "value"],
    "label2id": {"B-PASSWORD": 3},
    "num_passes": 3,
    "bypass": "residual",
    "low_pass": 4000,
    "pin_memory": 1,
    "author": "me",
    "password_file": "/run/password",
    "use_auth_token": True,
    "hub_token": None,
    "commit": "d7e5ca7f8c313ba2fddb738d5c586c79620a31e9",
    "model": "HuggingFaceTB/SmolLM2-135M",
    "output_dir": "/data/hf_cache/sk-learn-baseline-of-the-tabular-task",
    "data": "https://host:8080/sets/a@main?split=train",
    "image": "torch:2.5@sha256:0123",
    "argv": ["--max-tokens", "5", "--use-auth-token", "--eos-token=</s>", "--sort-key", "length"],
    "optimizer": "Adam(lr=0.1, key=None, eos_token='</s>', experts_per_token=2)",
}


@pytest.mark.parametrize("name", NAMES)
def test_the_value_of_a_secret_name_gives_way_to_a_placeholder(name):
    assert check_config({name: "sesame", "nested": [{name: "sesame"}]}) == {
        name: REMOVED,
        "nested": [{name: REMOVED}],
    }


@pytest.mark.parametrize("text", TEXTS)
def test_a_secret_is_removed_from_any_text_and_the_rest_stays(text):
    clean = scrubbed(f"It failed on {text}\nand stopped.")
    assert "sesame" not in clean.lower() and REMOVED in clean
    assert clean.startswith("It failed on ") and clean.endswith("\nand stopped.")
    assert scrubbed(clean) == clean


@pytest.mark.parametrize("clean", [check_config, shareable])
def test_secrets_are_found_in_lists_objects_numbers_and_names(clean):
    settings = {
        "argv": ["--api-key", "sesame", "--lr", "0.1"],
        "headers": [("Authorization", "sesame"), ("Accept", "json")],
        "env": [{"name": "HF_TOKEN", "value": "sesame"}],
        "login": argparse.Namespace(user="me", password="sesame"),
        "mirrors": {"https://me:sesame@host": 1},
        "mailer_key": LONG,
        "password": 123456,
    }
    found = clean(settings)
    assert "sesame" not in json.dumps(found) and found["password"] == REMOVED
    assert found["argv"] == ["--api-key", REMOVED, "--lr", "0.1"]
    assert found["headers"] == [["Authorization", REMOVED], ["Accept", "json"]]
    assert without_secrets(found) == found


def test_a_table_of_keys_loses_those_that_a_machine_has_made_up():
    found = without_secrets({"keys": {"openai": LONG, "image": "pixel_values"}})
    assert found == {"keys": {"openai": REMOVED, "image": "pixel_values"}}


def test_harmless_settings_keep_their_values():
    assert check_config(HARMLESS) == shareable(HARMLESS) == HARMLESS


@pytest.mark.parametrize(
    "text",
    [
        "A NaN appeared in the forward pass: at attention/key.",
        "Cannot read the weights of embeddings/cls_token (KeyError: 'weight').",
        "attention/key: Gradients are not recorded.",
        "s3://bucket/run cannot be reached.",
    ],
)
def test_a_note_without_a_secret_stays_as_it_is(text):
    assert scrubbed(text) == text


@pytest.mark.timeout(60)
@pytest.mark.parametrize("piece", ["key=", "token=[", "://a:", "sk-", 'password="', "a"])
def test_a_long_text_that_repeats_itself_does_not_hang_a_reader(piece):
    assert scrubbed(piece * 30_000 + " and so on").endswith(" and so on")


@pytest.mark.slow
def test_the_settings_of_real_trainers_models_and_adapters_stay_whole(tmp_path):
    import peft
    import transformers

    models = ("bert", "t5", "llama", "mixtral", "whisper", "clip", "llava", "wav2vec2", "gpt2")
    for config in (
        transformers.TrainingArguments(tmp_path),
        transformers.GenerationConfig(),
        peft.LoraConfig(target_modules=["query", "key", "value"]),
        *map(transformers.AutoConfig.for_model, models),
    ):
        settings = plain(config.to_dict())
        changed = {name for name, value in check_config(settings).items() if value != settings[name]}
        # The Trainer has put placeholders of its own there.
        assert changed <= {"hub_token", "push_to_hub_token"}
