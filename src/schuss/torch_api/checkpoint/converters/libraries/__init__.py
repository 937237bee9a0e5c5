"""The allow-list: one `Converter` for each foreign optimizer that schuss can continue from."""

from schuss.torch_api.checkpoint.converters.libraries import (
    bitsandbytes,
    muon,
    optimi,
    others,
    pytorch_optimizer,
    timm,
)

CONVERTERS = (
    *bitsandbytes.CONVERTERS,
    *timm.CONVERTERS,
    *pytorch_optimizer.CONVERTERS,
    *optimi.CONVERTERS,
    *muon.CONVERTERS,
    *others.CONVERTERS,
)
