"""Logprobs in the replies of OpenAI-style servers, vLLM and SGLang."""

import json

import numpy as np
import pytest

from rxhash import FormatError, MismatchError
from rxhash._parity.files import compare_files
from rxhash.parity import assert_parity, parity_errors

VALUES, PROMPT = [-0.5, -1.25, -3.0], [-2.0, -4.0]


def chat(values=VALUES, text="abc", **extra):
    content = [
        {
            "token": token,
            "logprob": value,
            "bytes": [ord(token)],
            "top_logprobs": [{"token": "z", "logprob": -0.1}],
        }
        for token, value in zip(text, values, strict=True)
    ]
    choice = {
        "index": 0,
        "finish_reason": "stop",
        "message": {"content": text},
        "logprobs": {"content": content},
    }
    return {"id": text, "object": "chat.completion", "created": 1, "choices": [choice], **extra}


def completion(values=VALUES, text="abc", **extra):
    logprobs = {"tokens": list(text), "token_logprobs": values, "top_logprobs": None, "text_offset": [0]}
    choice = {"index": 0, "finish_reason": "stop", "logprobs": logprobs, **extra}
    return {"object": "text_completion", "choices": [choice]}


def sglang(values=VALUES, text="abc", prompt=(), spelled=True):
    meta = {
        "finish_reason": {"type": "length"},
        "input_token_logprobs": [[value, 7 + at, None] for at, value in enumerate([None, *prompt])],
        "output_token_logprobs": [
            [value, ord(token), token if spelled else None] for token, value in zip(text, values, strict=True)
        ],
    }
    return {"text": text, "meta_info": meta}


def responses(values=VALUES, text="abc"):
    tokens = chat(values, text)["choices"][0]["logprobs"]["content"]
    return {"object": "response", "output": [{"type": "reasoning"}, {"content": [{"logprobs": tokens}]}]}


def vllm_prompt(rank=2):
    """The prompt's own token comes first, and then the likeliest."""
    likeliest = {"1": {"logprob": -0.1, "rank": 1}}
    return [
        None,
        *({str(8 + at): {"logprob": value, "rank": rank}} | likeliest for at, value in enumerate(PROMPT)),
    ]


@pytest.fixture
def files(tmp_path):
    def compare(reference, actual, key=None, mask=None):
        for name, value in (("a", reference), ("b", actual)):
            lines = value if isinstance(value, tuple) else [value]
            (tmp_path / name).write_text("".join(json.dumps(each) + "\r\n" for each in lines), "utf-8-sig")
        return compare_files(str(tmp_path / "a"), str(tmp_path / "b"), key, 0, 0, mask)

    return compare


@pytest.mark.parametrize("kind", [chat, completion, sglang, responses])
def test_a_reply_compares_with_numbers_and_with_other_replies(files, kind):
    for other in (VALUES, chat(), completion(), sglang()):
        assert files(kind(), other).to_dict()["count"] == 3
        assert files(other, kind()).is_identical
        assert_parity(kind(), other)
    assert parity_errors(kind([-0.5, -1.0, -3.0]), np.array(VALUES))["max_abs"] == 0.25
    assert files(kind([-0.5, -1.0, -3.0]), {"logprobs": VALUES}).failures
    assert files(kind(), {"ours": VALUES, "ids": [1, 2, 3]}, "ours").is_identical


@pytest.mark.parametrize("kind", [chat, completion, sglang, responses])
def test_equal_logprobs_of_other_tokens_do_not_pass(files, kind):
    result = files(kind(), chat(text="axc"))
    assert "tokens differ, first at index 1" in result.failures[0]
    assert not result.is_identical
    with pytest.raises(MismatchError, match="tokens differ"):
        assert_parity(kind(), kind(text="axc"), atol=9)
    with pytest.raises(FormatError, match="tokens differ"):
        parity_errors(kind(), kind(text="axc"))
    with pytest.raises(FormatError, match=r"tokens differ.*lengths differ"):
        files(kind(), kind(VALUES[:2], "ax"))
    assert_parity(kind(), kind(text="axc"), mask=[1, 0, 1])


def test_tokens_are_checked_under_any_key_and_in_the_prompt(files):
    key = "choices.logprobs.content.top_logprobs.logprob"
    assert not files(chat(), chat(), key).failures
    assert "tokens differ" in files(chat(), chat(text="axc"), key).failures[0]
    assert "in the prompt" in files(chat(prompt_token_ids=[1, 2]), chat(prompt_token_ids=[1, 3])).failures[0]
    assert files(completion(text=["token_id:97", "token_id:98", "token_id:0"]), sglang()).failures
    assert files(completion(token_ids=[97, 98, 0]), sglang()).failures


def test_what_was_not_compared_is_named(files):
    assert {"tokens", "top_logprobs", "created"} <= set(files(chat(), sglang(spelled=False)).unchecked)
    assert "tokens" not in files(chat(), sglang()).unchecked
    with pytest.warns(UserWarning, match="Not all tokens"):
        assert_parity(chat(), sglang(spelled=False))


def test_a_part_is_never_guessed(files):
    both = sglang(prompt=PROMPT)
    for other in (VALUES, PROMPT, chat()):
        with pytest.raises(FormatError, match="--key logprobs or --key prompt_logprobs"):
            files(both, other)
        with pytest.raises(FormatError, match="the list that you mean"):
            assert_parity(both, other)
    assert "prompt_logprobs" in files(both, chat(), "logprobs").unchecked
    assert files(both, PROMPT, "input_token_logprobs").is_identical
    assert_parity(both["meta_info"]["input_token_logprobs"], PROMPT)
    assert files(both, chat(prompt_logprobs=vllm_prompt())).errors["count"] == 5
    assert "'prompt_logprobs'" in files(both, sglang(prompt=[-2.0, -5.0])).failures[0]
    with pytest.raises(FormatError, match="the other file only 'logprobs'"):
        files(chat(), {"prompt_logprobs": VALUES})


def test_the_prompts_own_token_is_found_among_vllms_candidates():
    def sorted_keys(value):
        return json.loads(json.dumps(value, sort_keys=True))

    assert_parity(vllm_prompt(), PROMPT)
    assert_parity(sorted_keys(vllm_prompt(rank=40)), PROMPT)
    with pytest.raises(FormatError, match="return_token_ids"):
        assert_parity(sorted_keys(vllm_prompt()), [-0.1, -0.1])
    reply = completion(prompt_logprobs=vllm_prompt(), prompt_token_ids=[7, 8, 9], logprobs=None)
    assert_parity(sorted_keys(reply), PROMPT)


def test_an_echoed_prompt_loses_only_its_first_token():
    assert_parity(completion([None, *VALUES], "sabc"), VALUES)
    with pytest.raises(MismatchError, match="in the prompt"):
        assert_parity(completion([None, *VALUES], "sabc"), completion([None, *VALUES], "tabc"))
    with pytest.raises(FormatError, match="None at index 1"):
        assert_parity(completion([-1.0, None, -1.0]), VALUES)


def test_choices_and_lines_are_rows(files):
    first, second, rows = chat(), chat([-9.0], "d"), [VALUES, [-9.0]]
    several = first | {"choices": [second["choices"][0] | {"index": 1}, *first["choices"]]}
    for batch in (several, [first, second], (first, second), [sglang(), sglang([-9.0], "d")]):
        assert files(batch, rows).is_identical
        assert_parity(batch, rows)
    lines = tuple({"custom_id": each["id"], "response": {"body": each}} for each in (first, second))
    assert files(lines, lines[::-1]).is_identical
    with pytest.raises(FormatError, match="custom_id 'd'"):
        files(lines, lines[:1])


@pytest.mark.parametrize(
    ("reply", "says"),
    [
        (completion(logprobs=None), "has no logprobs"),
        ({"text": "a", "meta_info": {"finish_reason": None}}, "has no logprobs"),
        ((chat(), completion(logprobs=None)), "only some"),
        ((chat(), {"error": {"code": 429}}), "among its replies"),
        (chat(object="chat.completion.chunk"), "streamed"),
        (chat(choices=[3]), "list of choices"),
        (completion(text="ab"), "3 logprobs for 2 tokens"),
        (completion([[1], [2], [3]]), "where a logprob belongs"),
        (chat(prompt_logprobs=[None, 3]), "one entry for each token"),
    ],
)
def test_a_reply_that_cannot_be_checked_is_refused(files, reply, says):
    with pytest.raises(FormatError, match=says):
        files(reply, reply)


def test_a_doubled_bos_is_another_prompt(files):
    result = files(chat(prompt_token_ids=[1, 5]), chat(prompt_token_ids=[1, 1, 5]))
    assert "2 tokens against 3" in result.failures[0]


def test_ids_that_do_not_line_up_with_the_logprobs_are_named(files):
    assert "token_ids" in files(completion(token_ids=[1, 2, 3, 4]), completion()).unchecked


def test_the_middle_of_a_name_leads_to_the_whole(files):
    with pytest.raises(FormatError, match=r"may mean.*content\.top_logprobs\.logprob"):
        files(chat(), chat(), "top_logprobs")


@pytest.mark.parametrize("key", ["response.choices.logprobs.token_logprobs", "token_logprobs"])
@pytest.mark.parametrize("lines", [1, 2])
def test_tokens_are_checked_in_replies_that_a_log_wraps(files, key, lines):
    ours, theirs = (({"response": completion(text=text)},) * lines for text in ("abc", "axc"))
    assert not files(ours, ours, key).failures
    assert "tokens differ" in files(ours, theirs, key).failures[0]
