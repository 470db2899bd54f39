"""The former home of `Empty`."""

from exporter.formats.format import Empty as Empty
