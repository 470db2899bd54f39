"""The pages. Each function here gathers what its template shows."""

from exporter.web.pages.site import PAGES, Page, Site

__all__ = ["PAGES", "Page", "Site"]
