"""Uses the package that openapi-python-client generates for the table `things`. Arguments: URL and token."""

import datetime
import sys
import uuid

from nullgate_client import AuthenticatedClient
from nullgate_client.api.default import slugs_batch, things_exists, things_read, tokens_read
from nullgate_client.models import SlugsBatchResponse200, Things, ThingsExistsBody, Tokens

LARGE_ID = 2**60 + 1

client = AuthenticatedClient(base_url=sys.argv[1], token=sys.argv[2])


def read_thing(key: int | str) -> Things:
    thing = things_read.sync(key, client=client)
    assert isinstance(thing, Things), thing
    return thing


thing = read_thing(LARGE_ID)
assert things_read.sync(thing.id, client=client) == thing
assert thing.day == datetime.date(2027, 1, 2)
assert thing.seen == datetime.datetime(2027, 1, 2, 3, 4, 5, tzinfo=datetime.UTC)
assert read_thing(1).day == "0000-00-00"

found = things_exists.sync_detailed(client=client, body=ThingsExistsBody([thing.id, LARGE_ID, LARGE_ID - 1]))
assert found.content == b'{"exists":[true,true,false]}', found

token = tokens_read.sync(uuid.UUID(int=7), client=client)
assert isinstance(token, Tokens) and tokens_read.sync(token.token, client=client) == token

batch = slugs_batch.sync(client=client, keys=["a b", "c+d", "e f"])
assert isinstance(batch, SlugsBatchResponse200), batch
assert [item and item.slug for item in batch.items] == ["a b", "c+d", None]
print("passed")
