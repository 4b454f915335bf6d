"""The tools of the conversations in `saved/`. They stand for a user's code, so never edit them."""

from datetime import date
from decimal import Decimal
from enum import Enum
from functools import partial
from typing import Annotated, Literal

from pydantic import BaseModel, Field


class Cabin(Enum):
    ECONOMY = "economy"
    BUSINESS = "business"


class Traveller(BaseModel):
    """Someone on a booking."""

    name: str
    age: Annotated[int, Field(ge=0)] | None = None


def flight_search(origin: str, day: date, cabin: Cabin = Cabin.ECONOMY):
    """Find flights.

    Args:
        origin: An airport's code.
        day: The day of departure.

    Returns:
        The flights, cheapest first.
    """
    return [{"flight": "XY12", "from": origin, "day": day, "cabin": cabin}]


def flight_book(flight: Annotated[str, "The flight's number."], travellers: list[Traveller]):
    """Book a flight. Note: this can't be undone."""
    return f"Booked {flight} for {travellers[0].name}."


def _pay(amount: Decimal, currency: Literal["EUR", "USD"], *, token: str):
    """Pay for the booking."""
    return f"Paid {amount} {currency} with {token}."


def page_open(url: str, **options):
    """Open a web page."""
    return f"The page at {url}. " * 30


TOOLS = [flight_search, flight_book, partial(_pay, token="t0"), page_open]
