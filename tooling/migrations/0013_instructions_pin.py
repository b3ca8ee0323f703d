from django.db import migrations, models

import tooling.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("tooling", "0012_provenance_and_budgets"),
    ]

    operations = [
        migrations.CreateModel(
            name="InstructionsPin",
            fields=[
                ("upstream", models.TextField(primary_key=True, serialize=False)),
                ("accepted", tooling.models.fields.JsonText(null=True)),
                ("quarantined", tooling.models.fields.JsonText(null=True)),
                ("rejection", tooling.models.fields.JsonText(null=True)),
                ("offered", models.BooleanField(default=True)),
            ],
        ),
    ]
