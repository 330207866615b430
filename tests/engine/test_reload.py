"""One engine for each kind of model."""

import pytest

from .harness import BLOCK_TOKENS, LENGTHS, engine, last_usable, prompt


@pytest.fixture(scope="module", params=["full", "swa", "mamba"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def llm(models, kind):
    with engine(models / kind) as running:
        yield running


@pytest.mark.parametrize("length", LENGTHS)
def test_prompt_reloads_to_its_last_usable_block(llm, kind, length):
    llm.assert_reloads(length, last_usable(length, BLOCK_TOKENS[kind]))


def test_second_turn_hits_inside_the_first_answer(llm, kind):
    first = prompt(200, "turn")
    second = first + llm.ask(first, 184).tokens + prompt(20, "question")
    cold = llm.cold(second)
    llm.wipe_device()
    # The answer's last token has no KV, so 383 tokens were computed.
    assert llm.ask(second) == (cold, {"full": 352, "swa": 352, "mamba": 320}[kind])


def test_third_prompt_resumes_where_two_forked(llm):
    shared = prompt(512, "document")
    for question in ("first", "second"):
        llm.ask(shared + prompt(300, question))
        llm.wipe_device()
    third = shared + prompt(300, "third")
    cold = llm.cold(third)
    llm.wipe_device()
    assert llm.ask(third) == (cold, 512)


@pytest.mark.parametrize(("document", "question"), [(1500, 100), (1100, 500)])
def test_second_question_reloads_most_of_a_long_document(llm, document, question):
    shared = prompt(document, "long document")
    llm.ask(shared + prompt(question, "first"))
    second = shared + prompt(question, "second")
    cold = llm.cold(second)
    llm.wipe_device()
    answer = llm.ask(second)
    assert answer.tokens == cold
    assert 0.75 * document <= answer.cached <= document


def test_one_token_requests_back_to_back_lose_no_store(llm):
    llm.assert_one_token_requests_lose_no_store()


def test_limits_of_one_request(llm, kind):
    tokens = prompt(700, "limits")
    cold = llm.ask(tokens, max_offload_tokens=256).tokens
    llm.wipe_device()
    assert llm.ask(tokens, max_load_tokens=0, max_offload_tokens=0) == (cold, 0)
    llm.wipe_device()
    assert llm.ask(tokens, max_load_tokens="lots", max_offload_tokens=-1) == (cold, 256)


def test_reset_straight_after_generate_empties_ram(llm):
    tokens = prompt(700, "reset")
    cold = llm.ask(tokens, 1).tokens
    assert llm.llm.reset_prefix_cache(reset_connector=True)
    assert llm.ask(tokens, 1) == (cold, 0)
