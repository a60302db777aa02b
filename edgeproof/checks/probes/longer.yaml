# Read after the first passages, where those leave a figure too near its limit to decide.
- prose: >-
    The bakery on the corner changed hands last spring, and the new owner has kept almost everything as it was. She still lights the ovens at three, and the first loaves are still on the shelves before the buses start to run. What she has changed is the afternoon. Her predecessor closed at two and threw away whatever was left, whereas she stays open until six and sells the remainder at half price. At first the neighbours thought that this would ruin her, because everybody would simply wait. In practice the people who come in the morning want their bread warm, and those who come after work had never been customers at all. She now bakes a third more than he did, and has taken on an apprentice from the college.
  essay: >-
    A river does not take the shortest way to the sea. Where the ground is nearly flat, the smallest obstacle pushes the current towards one bank, and the faster water there begins to cut it away. Sand settles on the opposite side, where the flow is slow, so the bend grows a little with every flood. After some centuries the loop is so wide that its two ends almost touch. Then, in a single wet night, the river breaks through the neck and abandons the old channel, which survives for a while as a curved lake. Engineers who straighten a river are therefore starting an argument that they cannot win. The water arrives downstream sooner and higher, and at once sets about making new bends.
  chat: |
    The leaves of my tomato plants are turning yellow from the bottom. Is something wrong?
    Not necessarily. The oldest leaves often fade once the plant starts to set fruit, and you can simply cut them off. If the yellowing is moving upwards quickly, the plant is probably short of nitrogen, so give it a liquid feed once a week. Check the soil as well: roots that stand in water cannot take up food, however much you add. Brown spots with rings around them are a different matter, since they point to a fungus. In that case remove those leaves and water only at the base.
  code: |
    function debounce(callback, delay) {
      let timer = null;
      return (...args) => {
        clearTimeout(timer);
        timer = setTimeout(() => callback(...args), delay);
      };
    }

    const input = document.querySelector("#search");
    input.addEventListener("input", debounce(async (event) => {
      const response = await fetch(`/api/books?title=${encodeURIComponent(event.target.value)}`);
      if (!response.ok) {
        throw new Error(`Request failed with status ${response.status}`);
      }
      render(await response.json());
    }, 250));
  languages: |
    Nous avons raté le dernier train et nous sommes rentrés à pied sous la pluie.
    Die Bibliothek bleibt wegen Bauarbeiten bis zum Ende des Monats geschlossen.
    El médico le dijo que bebiera más agua y que durmiera ocho horas.
    Мой брат работает учителем в маленькой школе.
    母は毎朝庭の花に水をやります。
    这家饭馆的菜又便宜又好吃。
    يقرأ أبي الجريدة كل يوم بعد الفطور.
    बच्चे मैदान में खेल रहे हैं।
- prose: >-
    Nobody had wound the clock in the town hall for eleven years when a retired plumber asked whether he might have a look at it. The council lent him the key, chiefly because refusing would have required a meeting. He found the mechanism under a tarpaulin, complete except for one small wheel, and spent the winter cutting a replacement out of an old brass tap. On the first of May it struck noon, about four minutes late. The people who live around the square had signed a petition to have it mended, and within a week several of them signed another, asking that it be silent at night. He has since added a lever for that purpose, which he climbs up to pull every evening at ten.
  essay: >-
    Insurance works because misfortune is unpredictable for one person and quite predictable for a million. No one can say whose house will burn down next year, but the number of fires in a large country hardly changes. Each household can therefore exchange a small chance of ruin for a modest, certain payment. The arrangement fails when the losses stop being independent. An earthquake damages every house in a city on the same morning, and no fund collected from that city alone could pay for it. This is why insurers buy insurance themselves, from companies that combine storms on one continent with droughts on another, and why some risks are in the end carried only by governments.
  chat: |
    I have a job interview on Friday and I get very nervous. How can I prepare?
    Start by writing down three things that you have done well at work, each as a short story with a problem, what you did, and the result. Most questions can be answered with one of them. Then say them aloud, to a friend if possible, because a sentence that looks fine on paper can be hard to speak. Read about the company and prepare two questions of your own. On the day, leave early and breathe slowly while you wait. It is perfectly acceptable to pause and think before you answer.
  code: |
    #include <stdio.h>
    #include <stdlib.h>

    struct node {
        int value;
        struct node *next;
    };

    /* Reverse a list in place, and return its new head. */
    struct node *reverse(struct node *head) {
        struct node *previous = NULL;
        while (head != NULL) {
            struct node *next = head->next;
            head->next = previous;
            previous = head;
            head = next;
        }
        return previous;
    }
  languages: |
    Il faut laisser reposer la pâte pendant une heure avant de la mettre au four.
    Unsere Nachbarn haben einen alten Hund, der den ganzen Tag im Garten schläft.
    Las entradas para el concierto se agotaron en menos de diez minutos.
    Поезд отправляется в семь часов утра.
    会議は午後三時から始まる予定です。
    他每天坐地铁去公司上班。
    سافرت أختي إلى المدينة لتدرس الطب.
    मुझे चाय में चीनी पसंद नहीं है।
- prose: >-
    By the third day of the walk we had stopped talking about the view and talked only about our feet. The path follows the top of the cliffs, which sounds level until you learn that every stream has cut a valley down to the beach. We would descend two hundred steps, cross a plank, and climb two hundred more. In the evening we reached a farm that lets a room to walkers. The woman who opened the door looked at us, said nothing, and came back with a bowl of hot water and some salt. She told us later that about half of her guests give up at this point, and that she keeps the bus timetable in the drawer beside the bed so that they need not ask for it.
  essay: >-
    It is tempting to think of memory as a recording that fades with age but is otherwise faithful. Experiments suggest something closer to a story that is told again each time it is needed. People who have watched a film of an accident will report broken glass if the question implies that there was some, and a week later they are certain that they saw it. Confidence turns out to be a poor guide, since it grows with repetition whether or not the details are right. None of this means that memory is badly designed. Its purpose is to help us act tomorrow, and for that a general lesson is usually worth more than an exact copy of yesterday.
  chat: |
    What is the difference between a debit card and a credit card?
    A debit card takes money directly from your bank account, so you can spend only what you already have. A credit card borrows from the bank, which sends you a bill once a month. If you pay that bill in full, it usually costs nothing. If you pay only part of it, the rest is charged interest at a high rate. Credit cards often give better protection when a purchase goes wrong, and using one carefully can improve your credit history. A debit card makes it harder to get into debt.
  code: |
    #!/bin/sh
    set -eu

    backup_dir="$HOME/backups/$(date +%Y-%m-%d)"
    mkdir -p "$backup_dir"
    for file in *.conf; do
        if [ -f "$file" ]; then
            cp "$file" "$backup_dir/"
            echo "Copied $file"
        fi
    done

    {
      "name": "weather-station",
      "interval_seconds": 60,
      "sensors": ["temperature", "humidity", "pressure"],
      "upload": {"enabled": true, "retries": 3}
    }
  languages: |
    Ma grand-mère écrit encore ses lettres à la main et refuse d'avoir un téléphone.
    Kannst du mir bitte sagen, wie ich am schnellsten zum Bahnhof komme?
    Cuando éramos niños pasábamos los veranos en el pueblo de mis abuelos.
    В этом городе много старых мостов и парков.
    昨日は風が強くて、電車が止まりました。
    请把窗户关上，外面太冷了。
    الجو حار جدا في فصل الصيف.
    यह किताब बहुत पुरानी है।
