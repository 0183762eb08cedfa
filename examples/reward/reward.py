"""A reward with a setting and with figures of its own. To try it on saved responses:

megarl score responses.jsonl reward.function=reward.py "reward.kwargs={max_words: 5}"
"""


def compute_score(solution_str: str, ground_truth: str, max_words: int = 20) -> dict[str, float]:
    """A right answer earns 1 if it is brief, and otherwise a half."""
    words = [word.strip(".,!?").lower() for word in solution_str.split()]
    is_right = ground_truth.lower() in words
    is_brief = len(words) <= max_words
    score = 0.0
    if is_right:
        score = 1.0 if is_brief else 0.5
    return {"score": score, "acc": is_right, "words": len(words)}
