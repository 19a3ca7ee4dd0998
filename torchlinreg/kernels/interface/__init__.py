"""Parts of `Backend`. In each, `MODULES` names where the back ends implement them."""
