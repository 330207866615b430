from .agents import run_agents, small_server


def test_admission_saves_work_and_changes_no_token(models, tmp_path):
    with small_server(models / "full", tmp_path / "without", max_hold_s=0) as served:
        without = run_agents(served)
    with small_server(models / "full", tmp_path / "with") as served:
        ours = run_agents(served)
        assert served.metric("vllm:kv_offload_released_requests_total") > 0
    assert ours.conversations == without.conversations
    assert ours.computed_tokens < without.computed_tokens
