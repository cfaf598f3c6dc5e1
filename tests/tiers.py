"""The tests that the short runs are made of. `conftest.py` gives each the marker that its list stands under.

An entry is a file or one test in it. Of a parametrized test, only the first case that is neither slow nor
for a GPU is taken, so a new case costs these runs nothing.
"""

TIERS = {
    # `make test-quick`: something of every layer. Keep to tiny models in fp32, in this process.
    "quick": [
        "test_repository.py",
        "test_files.py",
        "test_journal.py",
        "test_transfers.py",
        "kernels/test_topk.py::test_matches_the_twin",
        "kernels/test_sparse.py::test_matches_the_twin",
        "kernels/test_future.py::test_matches_the_twin",
        "kernels/test_paged.py::test_matches_the_twin",
        "scorers/test_scorers.py",
        "scorers/test_target.py",
        "scorers/test_recurrence.py::test_chunks_equal_steps",
        "data/test_batches.py",
        "data/test_chat.py",
        "data/test_layouts.py",
        "data/test_readers.py",
        "export/test_format.py",
        "cache/test_engine.py",
        "hf/test_attach.py::test_families_match_the_reference",
        "hf/test_attach.py::test_bad_settings",
        "hf/test_baselines_by_hand.py",
        "hf/test_cache.py::test_a_fork_goes_its_own_way",
        "hf/test_cache.py::test_a_saved_cache_is_tied_to_model_and_policy",
        "hf/test_generation.py::test_a_second_turn_feeds_only_what_is_new",
        "hf/test_generation.py::test_each_left_padded_row_equals_its_solo_run",
        "hf/test_hybrids.py::test_the_state_is_forked_saved_and_reordered",
        "hf/test_quantized_slots.py::test_any_chunking_equals_the_masked_pass_over_rounded_tokens",
        "hf/test_released_caches.py",
        "serving/test_settings.py",
        "eval/test_statistics.py",
        "eval/test_survival.py",
        "eval/test_report.py::test_a_report_opens_with_its_conclusion",
        "eval/test_tasks_benchmarks.py::test_published_fields",
        "eval/test_tasks_probes.py::test_the_released_cases_never_change",
        "train/test_losses.py",
        "train/test_passes.py::test_hard_pass_prefill_and_decoding_agree",
        "bench/test_bench.py::test_targets_are_judged_at_the_reference_sizes_and_on_their_device_only",
        "bench/test_bench.py::test_floors_count_the_pairs_and_the_bytes_that_a_cache_really_has",
        "workflows/test_python_evaluate.py::test_the_planned_bytes_are_the_caches",
        "cli/test_fit.py::test_fit_export_generate_and_eval",
    ],
    # `make test-vllm-short`, which CI runs against real vLLM.
    "vllm_short": [
        "serving/test_engine.py::test_chunked_preempted_and_cached_requests_equal_attach",
        "serving/test_engine.py::test_learned_scorers_at_4_bits_equal_attach",
        "serving/test_turns.py::test_random_turns_branches_and_cancellations_equal_attach",
        "serving/test_families.py::test_a_hybrid_without_prefix_caching_reuses_nothing",
        "serving/test_server.py::test_a_client_chats_with_the_shipped_scorers",
        "serving/test_capacity.py::test_default_flags_pass_vllms_check_and_use_most_pages",
        "serving/test_startup.py::test_the_server_is_local_unless_told_otherwise",
    ],
}
