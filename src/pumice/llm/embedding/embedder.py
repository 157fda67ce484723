"""What `Model.embed` and `Model.rerank` do. The server calls the two halves by themselves."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pumice.host.types import Floats
from pumice.llm.embedding.pooling import POOLINGS, normalised
from pumice.llm.embedding.recipe import Recipe
from pumice.llm.embedding.runs import Runs
from pumice.llm.embedding.texts import Text, Texts
from pumice.llm.engine.sequence import Progress
from pumice.llm.sampling import check_count
from pumice.llm.text.tokenizer import Tokenizer
from pumice.nn.decoder import Decoder
from pumice.nn.encoder import Encoder
from pumice.runtime.device import Device


class Embedder:
    def __init__(
        self, network: Decoder | Encoder, tokenizer: Tokenizer, recipe: Recipe, device: Device
    ) -> None:
        self._network, self._recipe, self._runs = network, recipe, Runs(network, device)
        texts = Texts(tokenizer, recipe)
        self.texts, self.pairs = texts.single, texts.pairs

    def vectors(
        self, texts: Sequence[Text], dimensions: int | None, progress: Progress | None
    ) -> Floats:
        """A vector that is cut to fewer `dimensions` is normalised again, if it was before."""
        recipe = self._recipe
        if dimensions is not None:
            check_count("dimensions", dimensions)
            if not 0 < dimensions <= recipe.size:
                raise ValueError(f"dimensions must be from 1 to {recipe.size}, not {dimensions}.")
        size = min(dimensions or recipe.dimensions or recipe.size, recipe.size)
        is_unit = size < recipe.size and recipe.steps[-1:] == (normalised,)

        def pooled(text: Text, x: Floats) -> Floats:
            return np.concatenate(
                [POOLINGS[name](x, text.first_pooled) for name in recipe.poolings]
            )

        results = np.empty((len(texts), size), np.float32)
        for index, vector in self._each(texts, pooled, progress):
            results[index] = normalised(vector[:size]) if is_unit else vector[:size]
        return results

    def scores(self, pairs: Sequence[Text], progress: Progress | None) -> Floats:
        network, results = self._network, np.empty(len(pairs), np.float32)
        assert not isinstance(network, Decoder)
        for index, score in self._each(pairs, lambda _, x: network.logits(x), progress):
            results[index] = score[0]
        return results

    def _each(
        self,
        texts: Sequence[Text],
        reduce: Callable[[Text, Floats], Floats],
        progress: Progress | None,
    ) -> Iterator[tuple[int, Floats]]:
        done, total = 0, sum(len(text.ids) for text in texts)
        for index, vectors in self._runs.vectors(texts):
            result = reduce(texts[index], vectors)
            for step in self._recipe.steps:
                result = step(result)
            yield index, result
            if progress:
                progress(done := done + len(vectors), total)
