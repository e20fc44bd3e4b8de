"""What `klts generate` runs when it is given nothing. The texts are made up, so no model knows them."""

from klts.text.examples import Example

DEMO_SAMPLES = 3
DEMO_EXAMPLES = [
    Example(
        id="lighthouse",
        source="The Karsk Point lighthouse was built in 1871 from granite brought by barge from the island of "
        "Vell. Its lamp burned whale oil until 1904, and it has run without a keeper since a storm destroyed "
        "the keeper's cottage in 1962.",
        query="Why does the Karsk Point lighthouse have no keeper?",
    ),
    Example(
        id="library",
        source="The town council of Eastmere voted on Tuesday to keep the Mill Street library open on Sundays. "
        "The trial began in March and raised visits by a third, mostly among students. The extra hours will "
        "cost 18,000 pounds a year, paid for by renting out the library's empty top floor.",
    ),
    Example(
        id="kettle",
        source="To descale the Brewmate kettle, fill it halfway with equal parts of water and white vinegar, "
        "boil it once and leave it for an hour. Do this every six weeks if your water is hard. Never use steel "
        "wool, which scratches the coating.",
        history=["There are white flakes in my kettle.", "That is limescale, and it is harmless."],
        query="How do I get rid of it?",
    ),
]
