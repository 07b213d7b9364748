"""Names the ways in which a run that began in an older format behaves differently from a new run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Compatibility:
    """A resumed run keeps the behaviour of the format version in which it began, so that it goes on as if unbroken.

    `Encoder.from_flags` takes `first_version` too, for the differences in how data is read.
    """

    first_version: int

    @property
    def reads_data_as_version_1(self) -> bool:
        """Tells whether the files and the labels are those of `corpus/version_1.py`."""
        return self.first_version == 1

    @property
    def pins_tiles(self) -> bool:
        """Tells whether the config's default tiles are used in place of a plan, as the dropout masks follow them."""
        return self.first_version == 1

    @property
    def decays_all_weights(self) -> bool:
        """Tells whether the optimizer has a single group, in which norms and biases get weight decay too."""
        return self.first_version == 1

    @property
    def loads_vision_tower(self) -> bool:
        """Tells whether a vision-language model is loaded whole, and not as a causal language model."""
        return self.first_version >= 3

    @property
    def dropout_follows_plan(self) -> bool:
        """Tells whether the dropout masks depend on the plan."""
        return self.first_version < 4

    @property
    def takes_overrides_literally(self) -> bool:
        """Tells whether `--config-overrides` are applied without making the rotary settings agree."""
        return self.first_version < 5

    @property
    def peft_chooses_adapters(self) -> bool:
        """Tells whether PEFT decides which layers get a LoRA adapter."""
        return self.first_version < 5

    @property
    def keeps_frozen_weights(self) -> bool:
        """Tells whether the weights that a model's own code freezes stay frozen, and frozen fp32 ones stay in fp32."""
        return self.first_version >= 5

    @property
    def balances_load(self) -> bool:
        """Tells whether documents are dealt to the replicas, and to the ranks of a ring, by their work.

        That changes dropout masks and a router's balance loss.
        """
        return self.first_version >= 6

    @property
    def refused_flags(self) -> tuple[str, ...]:
        """Returns the flags that the run cannot have begun with, because its version did not have them."""
        if self.first_version < 5:
            return ("--extend-context", "--weights", "--processor-kwargs")
        return ()
