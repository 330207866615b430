"""Chunked local attention, images, LoRA, drafts and logprobs, all in one engine."""

import random

import pytest

from .harness import LENGTHS, engine, last_usable, prompt


@pytest.fixture(
    scope="module",
    params=[True, pytest.param(False, marks=pytest.mark.extra)],
    ids="async={}".format,
)
def llm(request, tmp_path_factory):
    from torch_cpu_platform.tiny_vision import write_vision_model

    model = tmp_path_factory.mktemp("vision")
    write_vision_model(model)
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}
    with engine(
        model,
        async_scheduling=request.param,
        speculative_config=drafts,
        enable_lora=True,
        lora_dtype="bfloat16",
        skip_tokenizer_init=False,
    ) as running:
        assert running.llm.collective_rpc("schedules_ahead") == [request.param]
        yield running


def assert_each_reloads_only_its_own(askers, tokens, shared, loaded):
    """`shared` tokens are the same for all of them."""
    colds = [asker.cold(tokens) for asker in askers]
    assert len(set(map(tuple, colds))) == len(askers)
    for expected in ([0] + [shared] * (len(askers) - 1), [loaded] * len(askers)):
        for asker, cold, count in zip(askers, colds, expected, strict=True):
            asker.wipe_device()
            assert asker.ask(tokens) == (cold, count)


# An attention chunk ends at 320, where the local layers need no block at all.
@pytest.mark.parametrize("length", [321, *LENGTHS])
def test_prompt_reloads_to_its_last_usable_block(llm, length):
    llm.assert_reloads(length, last_usable(length, 32))


def test_adapter_reloads_only_its_own_kv(llm, tmp_path):
    from torch_cpu_platform.tiny_vision import write_lora
    from vllm.lora.request import LoRARequest

    askers = [llm]
    for n in (1, 2):
        write_lora(tmp_path / str(n), seed=n)
        askers.append(llm.using(lora=LoRARequest(f"adapter {n}", n, str(tmp_path / str(n)))))
    assert_each_reloads_only_its_own(askers, prompt(400, "lora"), shared=0, loaded=384)


def noise(seed):
    from PIL import Image

    return Image.frombytes("RGB", (32, 32), random.Random(seed).randbytes(3 * 32 * 32))


def test_another_image_reloads_only_the_text_before_it(llm):
    from torch_cpu_platform.tiny_vision import IMAGE_TOKEN

    # The image takes tokens 170 to 233 of 300.
    tokens = [*prompt(170, "before"), IMAGE_TOKEN, *prompt(66, "after")]
    askers = [llm.using(image=noise(seed)) for seed in (1, 2)]
    assert_each_reloads_only_its_own(askers, tokens, shared=160, loaded=288)


def test_reload_ends_inside_an_image(llm):
    from torch_cpu_platform.tiny_vision import IMAGE_TOKEN

    # The image takes tokens 150 to 213 of 220.
    tokens = [*prompt(150, "before"), IMAGE_TOKEN, *prompt(6, "after")]
    assert_each_reloads_only_its_own([llm.using(image=noise(3))], tokens, shared=0, loaded=192)


def logprobs(steps):
    return [{token: entry.logprob for token, entry in step.items()} for step in steps]


def assert_close(steps, expected):
    assert logprobs(steps) == [pytest.approx(step, abs=2e-3) for step in logprobs(expected)]


def test_answer_with_accepted_and_rejected_drafts_reloads(llm):
    def drafts():
        names = ("draft", "accepted")
        return [llm.metric(f"vllm:spec_decode_num_{name}_tokens") for name in names]

    first, before = prompt(200, "turn"), drafts()
    # Out of so few tokens, even a random model repeats itself.
    repetitive = llm.using(allowed_token_ids=[5, 6, 7])
    answer = repetitive.ask(first, 184).tokens
    drafted, accepted = (now - then for now, then in zip(drafts(), before, strict=True))
    assert 20 < accepted < drafted - 20
    for n in range(170, 184):  # A request for one token accepts no draft.
        assert repetitive.ask(first + answer[:n], 1, max_offload_tokens=0).tokens == [answer[n]]

    second = [first + answer + prompt(20, "question")]
    llm.wipe_device()
    [cold] = llm.using(logprobs=5).generate(second, max_load_tokens=0, max_offload_tokens=0)
    llm.wipe_device()
    [warm] = llm.using(logprobs=5).generate(second)
    # The answer's last token has no KV, so 383 tokens were computed.
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, 352)
    assert warm.outputs[0].token_ids == cold.outputs[0].token_ids
    assert_close(warm.outputs[0].logprobs, cold.outputs[0].logprobs)


def test_prompt_logprobs_load_nothing_but_store(llm):
    tokens = prompt(300, "prompt logprobs")
    scoring = llm.using(prompt_logprobs=0)
    [cold] = scoring.generate([tokens])
    llm.wipe_device()
    [again] = scoring.generate([tokens])
    assert again.num_cached_tokens == 0
    assert [token for step in again.prompt_logprobs[1:] for token in step] == tokens[1:]
    assert_close(again.prompt_logprobs[1:], cold.prompt_logprobs[1:])
    llm.wipe_device()
    assert llm.ask(tokens) == (list(cold.outputs[0].token_ids), 288)


def test_batch_reloads_while_its_other_requests_run(llm):
    prompts = [prompt(length, "batch") for length in range(200, 600, 50)]
    colds = [llm.cold(tokens) for tokens in prompts]
    llm.wipe_device()
    llm.ask_all(prompts[::2])
    llm.wipe_device()
    loaded = [0 if n % 2 else last_usable(len(tokens), 32) for n, tokens in enumerate(prompts)]
    assert llm.ask_all(prompts) == list(zip(colds, loaded, strict=True))


def test_one_token_requests_back_to_back_lose_no_store(llm):
    llm.assert_one_token_requests_lose_no_store()
