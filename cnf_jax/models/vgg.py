"""The base model of Layer States: VGG16's convolutions (Simonyan and Zisserman, 2014), with one dense layer."""

from jaxtyping import Array, Float

from cnf_jax.models.backbone import Backbone, BackboneWithStates
from cnf_jax.models.layers import ConvNorm, FeatureMap, LayerOptions, apply_max_pool

_STAGES = ((2, 64), (2, 128), (3, 256), (3, 512), (3, 512))  # (convolution count, channels at width=1)


class Vgg(Backbone):
    """Five stages of convolutions, each followed by a max-pool. It takes the options of `Backbone`."""

    def _apply_stages(self, x: FeatureMap, options: LayerOptions) -> tuple[FeatureMap, ...]:
        features = []
        for stage, (depth, channels) in enumerate(_STAGES, 1):
            x = x if stage == 1 else apply_max_pool(x, options)
            for index in range(depth):
                name = "stem" if (stage, index) == (1, 0) else f"stage_{stage}_conv_{index}"
                x = ConvNorm(self._scale_channels(channels), options, name=name)(x)
            x = self._apply_dropout(x, options)
            features.append(x)
        return tuple(features)

    def _pool_last_stage(self, x: FeatureMap, options: LayerOptions) -> Float[Array, "batch channels"]:
        return super()._pool_last_stage(apply_max_pool(x, options), options)


class VggStates(BackboneWithStates, Vgg):
    """The paper's augmented model, with a State Block before each max-pool."""
