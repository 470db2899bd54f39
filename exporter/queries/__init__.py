"""The answers that the JSON API, the pages and `report` share."""
