"""Takes this rank's shard of the arguments of a model call."""

from torch import Tensor
from transformers import PreTrainedModel

from deepspeed_alst.activations.plan import TowerMemory
from deepspeed_alst.attention.call import TwoWay
from deepspeed_alst.batch.layout import Layout
from deepspeed_alst.models.labels import Labels, read_class_labels, read_token_labels, vocabulary_of
from deepspeed_alst.models.queries import TokenQuery
from deepspeed_alst.models.structure.parts import HeadKind, padding_id_of
from deepspeed_alst.models.vision.copies import without_copies
from deepspeed_alst.models.whole_batch import WholeBatch


class ShardedInputs:
    """`ShardedInputs` hold one call's batch as this rank sees it under `layout`. Building them runs no collective.

    `findings`, `query`, `device`, `tower` and `has_labels` are those of the `WholeBatch`.

    Attributes:
        media: The images and videos that must be encoded, by modality.
        runs_tower: Whether the tower runs in this pass. It must also run where only other replicas have media.
        positions: Each token's position in its document, `[1, shard]`.
        last_position: The largest position in the whole batch, on any rotary axis.
        two_way: The runs of image tokens that attend to each other in both directions.
        kwargs: All arguments for the model's own forward on this shard.
        labels: What the head is to compute.
    """

    def __init__(self, model: PreTrainedModel, batch: WholeBatch, layout: Layout, loss_reduction: str) -> None:
        self.findings = batch.findings
        self.query = batch.query
        self.device = batch.device
        self.tower = batch.tower
        self.has_labels = batch.has_labels
        self.layout = layout
        self.media = {
            modality: without_copies(media, batch.documents, layout) for modality, media in batch.media.items()
        }
        self.runs_tower = bool(self.media)
        self.two_way = _two_way_runs(batch, layout)

        shards = {name: layout.shard(types) for name, types in batch.token_types.items()}
        if batch.ids is None:
            shards["inputs_embeds"] = layout.shard(batch.arguments["inputs_embeds"])
        else:
            shards["input_ids"] = layout.shard(batch.ids)
        self.positions = layout.shard(batch.documents.positions).to(self.device)
        if batch.axes is None:
            self.last_position = int(batch.documents.positions.max())
            shards["position_ids"] = self.positions
        else:
            self.last_position = int(batch.axes.max())
            shards["position_ids"] = layout.shard(batch.axes.movedim(0, -1)).movedim(-1, 0).contiguous()
        self.kwargs = {name: shard.to(self.device) for name, shard in shards.items()} | batch.options
        self.labels = self._read_labels(model, batch, loss_reduction)

    @property
    def kept_slots(self) -> Tensor | None:
        """Returns the slots of the tokens that get logits, `[batch, kept]`, or None if all tokens do."""
        return self.labels.kept_slots

    def tower_memory(self) -> TowerMemory:
        """Returns the memory that the vision tower needs on this rank."""
        if not (self.tower and self.media):
            return TowerMemory()
        return self.tower.need_on_rank(self.media.values(), self.layout)

    def _read_labels(self, model: PreTrainedModel, batch: WholeBatch, reduction: str) -> Labels:
        parts = self.findings.parts
        if parts.head_kind is HeadKind.LANGUAGE:
            vocabulary = self.findings.get("vocabulary", lambda: vocabulary_of(parts.head))
            merges_copies = not isinstance(self.query, TokenQuery) or self.query.is_alike_for_copies
            return read_token_labels(
                batch.arguments, batch.documents, self.layout, reduction, vocabulary, merges_copies
            )
        if parts.head_kind is HeadKind.NONE:
            return Labels()
        return read_class_labels(batch.arguments, batch.documents, parts.head_kind, padding_id_of(model), self.device)


def _two_way_runs(batch: WholeBatch, layout: Layout) -> TwoWay:
    if batch.two_way is None or batch.image_masks is None:
        return TwoWay()
    runs = layout.runs(batch.two_way)
    longest_image = max(map(len, runs), default=0)
    if longest_image > batch.image_masks.max_image_tokens:
        raise ValueError(
            f"An image of {longest_image} tokens would see past the model's sliding window of "
            f"{batch.image_masks.max_image_tokens}, which cannot be sharded. Have the processor make fewer tokens of "
            "an image."
        )
    return TwoWay(runs, batch.image_masks.layers)
