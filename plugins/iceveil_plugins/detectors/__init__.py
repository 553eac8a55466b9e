"""The built-in detectors of `iceveil discover`."""

from iceveil.api import Detector
from iceveil_plugins.detectors import accounts, people
from iceveil_plugins.detectors.evidence import tidied

_KINDS = {
    "email": people.email,
    "phone": people.phone,
    "street_address": people.street_address,
    "ip_address": people.ip_address,
    "payment_card": accounts.payment_card,
    "iban": accounts.iban,
    "national_id": accounts.national_id,
    "birth_date": people.birth_date,
    "person_name": people.person_name,
    "secret": accounts.secret,
}
DETECTORS = tuple(Detector(kind, tidied(detect)) for kind, detect in _KINDS.items())
