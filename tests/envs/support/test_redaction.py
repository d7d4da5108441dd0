"""What counts as a secret, and that nothing else is touched."""

import json
import os
import random
import string
from urllib.parse import quote_plus

import pytest

from turngym.envs import UsageError
from turngym.envs.support.redaction import concealed, hide, hide_in_json, remember, scrub
from turngym.envs.support.variables import with_variables

ORDINARY = [
    "Enter the password: then press a key.",
    "Call /weather?api_key=YOUR_API_KEY or db://user:***@host, with --password <password> or api_key=your_key_here",
    "KeyError: 'answer_2024'",
    "unknown key: ABC12345",
    "sorted(rows, key=lambda row: row.token_count)",
    "Basic arithmetic, and the Bearer of bad news",
    "http://127.0.0.1:8000/v1/items?page=2&key=color",
    "write to me@example.org at http://example.org:80/@me",
    "--max-num-batched-tokens 4096 --tokenizer Qwen/Qwen3-0.6B --eos-token <|im_end|>",
    "http://localhost:8000?email=me@example.org, http://[::1]:80/@me and docker://python:3.12@sha256:abcd",
    "http://api.test/items?sort_key=created_at&page=2",
    "--api-key is required, and so is --password followed by text",
    "connect(password=password, api_key=os.environ['KEY']) or login(user=NAME, password=PASS)",
    "sk-learn-is-a-library-for-models and hf_hub_download_with_retries",
    "postgresql://me:${env:DB_PASSWORD}@db/games --api-key ${env:KEY} password=${env:WORD}",
]


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_is_left_as_it_is(text):
    remember({"system": text})
    assert scrub(text) == hide(text) == concealed({"system": text})["system"] == text


@pytest.mark.parametrize(
    "form",
    [
        "cannot reach postgresql://me:{}@db:5432/games",
        "postgresql://me:a/{}@db",
        "Server=db;Uid=me;Pwd={};",
        "Authorization: Token {}",
        "{{'token': '{}abcdef'}}",
        "http://api.test/w?appid={}&q=1",
        "redis://:{}@db",
        "https://me:a@{}@db/",
        "https://{}aaaaaaaa@git.test/repo",
        "429 for url 'http://api.test/w?q=Oslo&key={}'",
        "http://api.test/w?access_token={}&q=1",
        "http://api.test/blob?sv=1&sig={}",
        "Illegal header value b'Bearer {}\\n'",
        "{{'X-Api-Key': '{}'}}",
        "{{'api_key': ['{}']}}",
        "host=db password={} user=me",
        "--api-key {} --port 1",
        "--hf-token={}",
        "--api-key 'two {}'",
        "OpenAI('sk-proj-{}abcdef')",
    ],
)
def test_an_error_loses_a_credential_that_was_never_seen_before(form):
    scrubbed = scrub(form.format("nEver5een9x"))
    assert "nEver5een9x" not in scrubbed and "[hidden]" in scrubbed
    assert scrub(scrubbed) == scrubbed


def test_what_a_model_plays_keeps_credentials_that_are_not_ours():
    lesson = "Connect with postgresql://student:Less0n4two@db/school?password=Less0n4two"
    assert hide(lesson) == lesson


def test_a_variables_secret_is_hidden_in_every_spelling(monkeypatch):
    draw = random.Random(0)
    for _ in range(50):
        secret = "k9" + "".join(draw.choices(string.ascii_letters + string.digits + "+/=\"'\\ é&%", k=14)) + "Z"
        monkeypatch.setenv(draw.choice(["SOME_API_KEY", "PGPASSWORD", "A_TOKEN", "MY_SECRET"]), secret + "\n")
        remember({})
        for spelling in secret, quote_plus(secret), repr(secret)[1:-1], json.dumps(secret)[1:-1]:
            assert hide([{"content": f"a {spelling} b"}]) == [{"content": "a [hidden] b"}]
        assert json.loads(hide_in_json(json.dumps({"info": [secret, 1.5]}))) == {"info": ["[hidden]", 1.5]}


def test_a_secret_of_digits_leaves_numbers_alone(monkeypatch):
    monkeypatch.setenv("BANK_API_KEY", "918273645546372")
    line = '{"logprob":-0.918273645546372,"text":"918273645546372"}'
    remember({})
    assert hide_in_json(line) == '{"logprob":-0.918273645546372,"text":"[hidden]"}'


def test_a_password_that_is_a_word_is_hidden_only_where_it_is_a_password(monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "postgres")
    monkeypatch.setenv("PAD_TOKEN", "<|endoftext|>")
    monkeypatch.setenv("ANSWER_KEY", "ground_truth")
    monkeypatch.setenv("LOCAL_API_KEY", "not needed")
    monkeypatch.setenv("SSH_KEY", os.getcwd())
    remember({"database": "postgresql://elk:moose@db"})
    text = f"postgres, not needed, a moose, ground_truth, <|endoftext|> and {os.getcwd()}"
    assert hide(text) == text
    assert hide("at postgresql://elk:moose@db") == "at postgresql://elk:[hidden]@db"


def test_settings_lose_their_secrets_and_nothing_else():
    kept = {
        "secret": "elephant",
        "answer_key": "ground_truth_2",
        "target_key": "math500_answer",
        "use_api_key": "false",
        "needs_password": 1,
        "pad_token": "<|reserved_200013|>",
        "max_tokens": 5,
        "key": "label00017",
        "local_api_key": "EMPTY",
        "covered_cell": "[hidden]",
        "api_key_env": "JUDGE_KEY",
        "api_key": "${env:GAME_KEY}",
        "tasks": [{"password": "R0wData123"}],
    }
    assert concealed(kept) == kept
    given = {"password": 1234, "openai_key": "zz81Kd92Lq", "token_env": "tok-81Kd92Lq", "headers": {"X-Api-Key": "a"}}
    hidden = dict.fromkeys(given, "${hidden}") | {"headers": {"X-Api-Key": "${hidden}"}}
    assert concealed(given) == concealed(hidden) == hidden
    assert concealed({"mcp": ["serve", "--api-key", "a", "-v"]}) == {"mcp": ["serve", "--api-key", "${hidden}", "-v"]}


def test_a_setting_can_name_a_variable(monkeypatch):
    monkeypatch.setenv("WORD", "Qw7rTy81uI\n")
    monkeypatch.setenv("LEVEL", "very_hard")
    log = []
    given = {"urls": ["db://me:${env:WORD}@db"], "level": "${env:LEVEL}", "prompt": "Pay ${price}", "log": log}
    filled = with_variables(given)
    assert filled == given | {"urls": ["db://me:Qw7rTy81uI@db"], "level": "very_hard"} and filled["log"] is log
    assert hide("Qw7rTy81uI is very_hard") == "[hidden] is very_hard"
    with pytest.raises(UsageError, match="NOT_THERE, which is not set"):
        with_variables({"key": "${env:NOT_THERE}"})


def test_arguments_of_any_shape_pass_unchanged():
    rooms, deep = [{} for _ in range(30)], ()
    for room in rooms:
        room["doors"] = rooms[:]
    for _ in range(5000):
        deep = (deep,)
    arguments = {"rooms": rooms, "deep": deep, 3: None, "empty": []}
    assert with_variables(arguments) is arguments
