"""Have the Prefect server post promotions, refusals and failed validations to a webhook.

    python notify.py https://chat.example/hooks/123

PREFECT_API_URL and PREFECT_API_AUTH_STRING say which server. Run it once.
"""

import sys

from prefect.automations import Automation
from prefect.blocks.webhook import Webhook
from prefect.events.actions import CallWebhook
from prefect.events.schemas.automations import EventTrigger

MESSAGE = """{"event": {{ event.event | tojson }}, "bundle": {{ event.payload.bundle | tojson }},
"text": {{ (event.payload.message or event.payload.error) | tojson }}}"""

webhook = Webhook(url=sys.argv[1], headers={"Content-Type": "application/json"})
Automation(
    name="hloflow to a webhook",
    trigger=EventTrigger(expect={"hloflow.promotion.*", "hloflow.validation.failed"}),
    actions=[
        CallWebhook(block_document_id=webhook.save("hloflow", overwrite=True), payload=MESSAGE)
    ],
).create()
