# No remedy is chosen by these. Only the last file of a mended job reads them, for its verdict.
- prose: >-
    The school orchestra has nine flutes, one cello and no violas, and its conductor has long since given up looking for music that was written for such a thing. Every August she sits at her kitchen table with a pencil and shares out the parts of some famous piece among whoever has signed up. The oboe solo goes to a boy with a saxophone. The drums are told to imagine that they are much further away. Parents who come to the winter concert sometimes say that they did not recognise the tune until the second time round, but they all come again. Two of her pupils now play for a living, and both claim that nothing since has been as difficult as keeping time in that hall.
  essay: >-
    Before the railways, every town kept its own time, and set its clocks to noon when the sun was highest. A traveller going west by coach adjusted his watch by a few minutes at each inn and thought nothing of it. Trains made this impossible, because a timetable has to mean the same thing at both ends of the line. The companies therefore adopted the time of the capital, and sent it along the telegraph wires each morning. For a generation many public clocks had two minute hands. The change was resented as an interference with nature, yet it was complete long before any law required it, which is how most standards come about.
  chat: |
    My laptop has become very slow lately. What can I do before I buy a new one?
    First see how full the disk is, because a computer needs some free space to work with. Delete or move large files until at least a tenth of it is empty. Next, look at the programs that start by themselves when you log in, and turn off those that you do not use. A browser with many open tabs can also take most of the memory. If the fan is always loud, dust may be making the machine overheat. Finally, replacing an old hard drive with a solid state one helps more than anything else.
  code: |
    class Inventory:
        def __init__(self):
            self.items = {}

        def add(self, name, quantity=1):
            if quantity <= 0:
                raise ValueError("quantity must be positive")
            self.items[name] = self.items.get(name, 0) + quantity

        def remove(self, name, quantity=1):
            if self.items.get(name, 0) < quantity:
                raise KeyError(f"not enough {name} in stock")
            self.items[name] -= quantity
  languages: |
    Le musée est gratuit le premier dimanche du mois, mais il y a toujours du monde.
    Nach dem Essen sind wir noch eine Stunde am Fluss spazieren gegangen.
    No encuentro las llaves del coche y ya llego tarde a la reunión.
    Она купила новое платье к празднику.
    この町には有名な温泉がたくさんあります。
    我的朋友下个月要搬到南方去。
    نشرب الشاي معا في المساء.
    मेरा घर स्टेशन के पास है।
- prose: >-
    My uncle kept bees on the roof of a block of flats for twenty years without the landlord finding out. He carried the hives up in pieces, disguised as shelves, and paid the caretaker in honey. City bees do surprisingly well, he used to say, because something is always in flower in a park or on a balcony, while in the country they have three weeks of plenty and then nothing but wheat. The secret came out one June, when a swarm settled on the traffic lights below and stopped the whole street. He went down in his slippers, shook it into a cardboard box, and was photographed for the evening paper. The landlord wrote the next day to ask for two jars.
  essay: >-
    Salt preserves food by drawing water out of it, which leaves too little for bacteria to grow in. For most of history this made it a necessity and not a seasoning, since there was no other way to keep the autumn's meat or the summer's fish. It also made salt very easy to tax. Everyone needed it, few places produced it, and it was too heavy to hide. Governments built roads to carry it and prisons for those who carried it without permission. Refrigeration ended all this within a few decades. Today far more salt is spread on icy roads than is eaten, and doctors spend their time persuading us to use less.
  chat: |
    How do I cook rice so that it does not turn out sticky?
    Rinse it first in cold water until the water runs clear, which washes off the loose starch. Use one and a half cups of water for each cup of rice, and add a little salt. Bring it to the boil, put on a tight lid, and turn the heat as low as it will go. Leave it for twelve minutes without stirring or lifting the lid. Then take the pan off the heat and let it stand for another ten. Long grain rice, such as basmati, stays separate more easily than short grain.
  code: |
    public static int binarySearch(int[] values, int target) {
        int low = 0;
        int high = values.length - 1;
        while (low <= high) {
            int middle = low + (high - low) / 2;
            if (values[middle] == target) {
                return middle;
            } else if (values[middle] < target) {
                low = middle + 1;
            } else {
                high = middle - 1;
            }
        }
        return -1;
    }
  languages: |
    Les enfants ont construit une cabane au fond du jardin avec de vieilles planches.
    Ich habe meinen Regenschirm gestern im Bus liegen lassen.
    La tienda de la esquina vende fruta fresca y pan recién hecho.
    Летом мы часто ездим на озеро ловить рыбу.
    弟は来年大学を卒業します。
    这本书我已经看了三遍了。
    وصلت الطائرة متأخرة بسبب الضباب.
    हम कल बाज़ार जाएँगे।
- prose: >-
    The night shift at the sorting office begins with a cup of coffee and a mountain of parcels. Machines read most of the addresses, and send whatever defeats them down a chute to a desk in the corner, where a man called the detective sits under a lamp. He gets the letters from children, the labels that have been out in the rain, and the postcards addressed to the house with the green door near the church. He has a shelf of old directories and a remarkable memory for surnames. On a good night he finds a home for nine out of ten. The rest are kept for three months, and then opened by two people together in the hope of a clue.
  essay: >-
    Birds that migrate at night steer partly by the stars, and they are not born knowing them. A young bird spends its first summer watching the sky turn, and notes the one point that stays still. When researchers raised some under an artificial sky that revolved around a different star, the birds treated that star as north for the rest of their lives. The method may seem roundabout, but it has an advantage over a fixed map. The axis of the earth drifts slowly, so that the pole star of today was not the pole star ten thousand years ago. An inherited picture would go out of date, while a rule for learning one does not.
  chat: |
    Can you explain why we have leap years?
    The earth takes about 365 and a quarter days to go around the sun, but a calendar needs a whole number of days. If we ignored the extra quarter, the seasons would slip by one day every four years, and after a few centuries winter would begin in the autumn months. Adding a day to February in every fourth year makes up for it. That is slightly too much, so a year that ends a century is a leap year only if it can be divided by 400. This is why 2000 had the extra day and 1900 did not.
  code: |
    <form action="/subscribe" method="post">
      <label for="email">Email address</label>
      <input type="email" id="email" name="email" required>
      <button type="submit">Sign up</button>
    </form>

    .card {
      display: flex;
      justify-content: space-between;
      padding: 1rem;
      border: 1px solid #ccc;
      border-radius: 4px;
    }

    UPDATE products SET price = price * 0.9 WHERE stock > 100;
  languages: |
    Je cherche un appartement plus grand, pas trop loin de mon travail.
    Am Wochenende soll es endlich wieder wärmer und sonniger werden.
    Todavía no hemos decidido adónde iremos de vacaciones este año.
    Врач посоветовал ему больше ходить пешком.
    冷蔵庫に牛乳がもう残っていません。
    孩子们正在教室里画画。
    أحب أن أمشي على شاطئ البحر.
    उसने अपनी माँ को पत्र लिखा।
- prose: >-
    When the reservoir fell to its lowest level in fifty years, the village that had been drowned to make it came back into view. First there was the top of a wall, then a row of gateposts, and by September one could walk along the main street and over the little bridge, which was still sound. People drove a long way to see it. Among them was a woman of eighty who had left at the age of twelve, and who went straight to a heap of stones and announced that this was the kitchen. She was disappointed only by how small everything was. The rain returned in October, and by Christmas there was nothing to see but water and a few ducks.
  essay: >-
    A queue forms even when a shop can serve customers faster than they arrive. The reason is that they do not arrive evenly. Time in which the cashier stands idle is lost for ever, whereas a sudden crowd has to be worked through one person at a time. As the average load comes near to the full capacity, the wait does not rise gently but shoots upwards. The same arithmetic governs hospitals, motorways and computer networks. A manager who sees an empty bed or an unused lane is inclined to call it waste, and removing it does save a little money. What it was buying, however, was the ability to recover from a bad hour.
  chat: |
    I want to start running, but I have not exercised for years. Where do I begin?
    Begin more gently than you think you need to. Three times a week, walk for five minutes, then alternate one minute of slow running with two minutes of walking, for about twenty minutes in all. You should be able to talk while you run. Each week make the running a little longer and the walking a little shorter. Rest for a day between sessions, since joints adapt more slowly than lungs do. If you have a heart condition or feel any pain in your chest, see a doctor first.
  code: |
    use std::collections::HashMap;

    fn count_words(text: &str) -> HashMap<String, usize> {
        let mut counts = HashMap::new();
        for word in text.split_whitespace() {
            *counts.entry(word.to_lowercase()).or_insert(0) += 1;
        }
        counts
    }

    fn main() {
        for (word, count) in count_words("the cat and the hat") {
            println!("{}: {}", word, count);
        }
    }
  languages: |
    Après l'orage, la route était couverte de branches et de feuilles.
    Meine Tochter lernt seit zwei Jahren Klavier und übt jeden Abend.
    El profesor explicó la lección dos veces porque nadie la entendía.
    Завтра у нас будет важный экзамен.
    週末は家族と山に登るつもりです。
    医生说他需要多休息几天。
    فتح المعلم الباب ودخل إلى الصف.
    गाँव में एक बड़ा पेड़ है।
