"""The gate as the HTTP handlers see it."""

from dataclasses import dataclass

from iceveil.config.settings import Settings
from iceveil.gate.actions import ActionGate
from iceveil.gate.entrance import Entrance
from iceveil.gate.reads import ReadGate
from iceveil.gate.stash import Stash
from iceveil.gate.writes import WriteGate
from iceveil.sealing import Sealer


@dataclass(frozen=True)
class Gate:
    settings: Settings
    sealer: Sealer
    stash: Stash
    entrance: Entrance
    read: ReadGate
    write: WriteGate
    actions: ActionGate
