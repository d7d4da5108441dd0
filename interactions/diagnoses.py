"""The usual ways in which a run goes wrong, read off its metrics, each with its usual remedy."""

from collections.abc import Callable, Mapping, Sequence

Stats = Mapping[str, float | None]

_STEPS = 3


def diagnose(history: Sequence[Stats]) -> dict[str, str]:
    """Each trouble that has held for the last three lines of metrics.jsonl, or from the start, with its remedy."""

    def lately(key: str, test: Callable[[float], bool]) -> bool:
        values = [stats.get(key) for stats in history[-_STEPS:]]
        return bool(values) and all(value is not None and test(value) for value in values)

    found, solved = {}, lately("success/mean", lambda share: share >= 0.95)
    if lately("groups/mixed", lambda share: share == 0):
        found["No group has differing rewards"] = (
            "The tasks are solved, and teach no more. Stop here, or use harder ones."
            if solved
            else "A group teaches only by its differences. Check the reward on a few episodes; then use easier tasks, "
            "give partial credit, raise group_size, or start with sft."
        )
    if lately("cut/replies", lambda share: share > 0.5):
        found["Most replies are cut"] = (
            "Raise interaction.max_response_length, ask for short answers, or turn reasoning off."
        )
    entropies = [stats.get("entropy") or 0 for stats in history]
    if not solved and lately("entropy", lambda entropy: entropy < 0.05) and max(entropies) > 10 * entropies[-1]:
        found["Entropy has collapsed"] = (
            "The policy no longer explores. Start again with a lower optimizer.lr or a higher algorithm.entropy_coef."
        )
    if lately("logprob_gap", lambda gap: gap > 0.1):
        found["logprob_gap is large"] = (
            "Sampler and trainer disagree about the same tokens. Try dtype = 'float32'; if episodes come from older "
            "weights, sample from fresher ones; algorithm.importance_sampling = 'token' corrects for what remains."
        )
    return found
