"""Natural text for the drafting workloads, whose speed depends on what the model writes. Each has about 300 tokens."""

from dataclasses import dataclass

NAMES = ("Alice", "Bruno", "Clara", "David", "Elena", "Frank", "Grace", "Henry")


@dataclass(frozen=True)
class Passage:
    """The edit puts one of `replacements` wherever `word` is."""

    text: str
    word: str
    replacements: tuple[str, ...]


_FERRY = """\
The ferry to the island leaves at seven, and Martin has not missed it in eleven years. He carries the post, two \
crates of milk and whatever the shop has ordered, and he stacks them under a green sheet near the stern. The \
crossing takes forty minutes in calm weather and a little over an hour when the wind comes from the west. Most \
passengers stay inside with their coffee, but he prefers the deck, where he can watch the harbour lights go out one \
by one.

On the far side a tractor is usually waiting. The road climbs past the school, bends around a field of black sheep \
and ends at a row of white houses that face the open sea. Nobody locks a door there, so the letters go on the \
kitchen table and the parcels go behind the stove. In winter Martin is often the only visitor of the week, and he \
has learned to allow ten minutes for each house, since everyone has a question about the mainland or a jar of \
something to send back.

Last spring the council proposed a bridge. There were drawings in the newspaper, a long meeting in the church hall \
and a vote that ended in a tie. The young families wanted a quicker way to the hospital, while the fishermen feared \
for the channel. Martin kept his opinion to himself. He said only that the milk would arrive on time either way, and \
then he went down to the pier to check the ropes."""

_GARDEN = """\
When Laura took over the garden behind the library, it held one apple tree, a broken bench and a great deal of \
gravel. She began by measuring the shade at every hour of a June day, and drew the result on the back of an old \
calendar. The southern wall turned out to be warm enough for tomatoes, while the corner by the drain would suit \
nothing but ferns.

The first year went mostly into the soil. Neighbours brought leaves, the bakery gave its eggshells, and a riding \
school delivered far more manure than anyone had asked for. Laura built six raised beds from scaffolding boards and \
left paths between them that were wide enough for a wheelchair. She planted beans and potatoes, because they forgive \
mistakes, and kept a notebook of what came up and what the pigeons ate.

By the third summer there was a waiting list for the beds. Children came on Tuesdays to weigh the harvest, and a \
retired plumber had connected the gutters to a line of blue barrels, so that the hose was needed only in August. The \
library started to lend seeds as well as books, on the condition that borrowers return a few more in the autumn. \
Visitors sometimes ask for the secret of the place. Laura tells them that there is none, hands them a bucket, and \
points to the nearest patch of weeds."""

_STOCK = '''\
def read_stock(path):
    """Read a file with a name, a count and a price on each line."""
    rows = []
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, start=1):
            if not line.strip() or line.startswith("#"):
                continue
            fields = [field.strip() for field in line.split(",")]
            if len(fields) != 3:
                raise ValueError(f"line {number} should have three fields")
            rows.append((fields[0], int(fields[1]), float(fields[2])))
    return rows


def total_value(stock):
    """Add up what everything on the shelves is worth."""
    return sum(count * price for name, count, price in stock)


def running_low(stock, limit=5):
    """List the names that should be ordered again, scarcest first."""
    scarce = [(count, name) for name, count, price in stock if count < limit]
    return [name for count, name in sorted(scarce)]


def print_report(path):
    stock = read_stock(path)
    print(f"{len(stock)} products, worth {total_value(stock):.2f}")
    for name in running_low(stock):
        print("order more of", name)'''

_CACHE = """\
class TimedCache {
  constructor(limit, lifetime) {
    this.limit = limit;
    this.lifetime = lifetime;
    this.store = new Map();
    this.hits = 0;
    this.misses = 0;
  }

  // Return the value for a key, unless it is missing or too old.
  get(key) {
    const record = this.store.get(key);
    if (record === undefined || Date.now() > record.expires) {
      this.misses += 1;
      return null;
    }
    this.hits += 1;
    return record.value;
  }

  // Keep a value, and drop the oldest one when there is no room.
  set(key, value) {
    if (this.store.size >= this.limit) {
      const [oldest] = this.store.keys();
      this.store.delete(oldest);
    }
    this.store.set(key, { value, expires: Date.now() + this.lifetime });
  }

  // Tell how often a request was answered from memory.
  hitRate() {
    const requests = this.hits + this.misses;
    return requests === 0 ? 0 : this.hits / requests;
  }
}"""

# SmolLM2-360M really makes these edits. Asked to rename a local variable, it copies the code unchanged.
PASSAGES = {
    "prose": (Passage(_FERRY, "Martin", NAMES), Passage(_GARDEN, "Laura", NAMES)),
    "code": (Passage(_STOCK, "path", ("filename", "source")), Passage(_CACHE, "limit", ("capacity", "maxSize"))),
}
