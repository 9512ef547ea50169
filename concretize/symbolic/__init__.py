"""Integer expressions over a call's sizes and scalars, and what is known about them."""
