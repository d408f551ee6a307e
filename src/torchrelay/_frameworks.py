"""Which other libraries' modules need something of the engine, and where in `integrations/` that is."""

# A module that holds a layer of such a class gets the adapter. If the library has not been imported, none does.
ADAPTERS = {
    "transformers.modeling_utils:PreTrainedModel": "torchrelay.integrations._transformers_adapter:TransformersAdapter",
    "lightning.pytorch:LightningModule": "torchrelay.integrations._lightning_adapter:LightningAdapter",
    "pytorch_lightning:LightningModule": "torchrelay.integrations._lightning_adapter:LightningAdapter",
}
# A `combine` value that asks for an adapter, whatever the module's classes.
NAMED_ADAPTERS = {"transformers": ADAPTERS["transformers.modeling_utils:PreTrainedModel"]}
# Globals that a module's constructor fills and its forward reads. A worker never runs the constructor.
REGISTRIES = [("transformers.utils.output_capturing", "_CAN_RECORD_REGISTRY")]
