"""Attribution of a copy to the words of its prompt."""

from byrote.geometry.detectors import Detector
from byrote.geometry.field import SharedProbeCache
from byrote.geometry.scoring import score_prompts
from byrote.tasks.mitigate.ablation import list_word_ablations


def compute_word_attributions(probes: SharedProbeCache, detector: Detector, prompt: str) -> list[tuple[str, float]]:
    """Compute how much the score decreases without each word.

    A gradient norm is cheaper, but the text encoder mixes a word into other tokens, which then get its attribution.
    """
    parts, ablations = zip(*list_word_ablations(prompt), strict=True)
    full_score, *scores = score_prompts(probes, detector, [prompt, *ablations])["score"].tolist()
    return [(part, full_score - score) for part, score in zip(parts, scores, strict=True)]
