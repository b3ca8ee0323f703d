"""What search stores: embeddings, and the searches that sessions have made."""

from django.db import models
from django.utils import timezone

from tooling.models.sessions import Session


class Embedding(models.Model):
    """One model's vector for the text of a tool or a group."""

    id = models.TextField(primary_key=True)  # the hash of the model's id and the text
    vector = models.BinaryField()  # little-endian 32-bit floats
    used_at = models.DateTimeField(default=timezone.now)


class Search(models.Model):
    """A session's search for tools. Once it is settled, it is kept only if nothing that it found was called."""

    session = models.ForeignKey(Session, models.CASCADE)
    query = models.TextField()  # redacted, and only its start
    found = models.TextField()  # the tools' names, best first, with spaces between
    semantic = models.BooleanField()
    at = models.DateTimeField(default=timezone.now)
    until = models.DateTimeField()  # A later call does not count as a result of this search.
    settled = models.BooleanField(default=False)

    class Meta:
        indexes = [models.Index(fields=["until"], condition=models.Q(settled=False), name="search_unsettled")]
