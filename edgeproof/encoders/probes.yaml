# Written for edgeproof. The quantiser never sees it. Each topic is a query and two documents.
topics:
  - - how long to boil an egg
    - Lower the eggs into simmering water and wait six minutes for a runny yolk, or ten for a firm one.
    - Grandma Rosa never timed anything in her kitchen, and somehow her eggs were always perfect.
  - - My parcel still hasn't arrived!
    - Orders from our Leeds warehouse reach most of Britain in two working days. Track yours with the link in your email.
    - Terrible service. DHL left the box out in the rain and nobody at Amazon would answer the phone.
  - - Who wrote Middlemarch?
    - George Eliot was the pen name of Mary Ann Evans, who published Middlemarch in eight parts from 1871.
    - I found the novel slow at first, but by the end I loved every one of its foolish, hopeful people.
  - - reset a forgotten password
    - Choose "Forgot password" on the sign-in page, and we will send a six-digit code to your phone.
    - After three wrong attempts the account is locked for an hour, which is really annoying.
  - - symptoms of iron deficiency
    - Tiredness, pale skin and shortness of breath are common in anaemia. A blood test can confirm it.
    - Dr Amara Okafor of the World Health Organization recommends lentils, spinach and a glass of orange juice.
  - - cheap flights to Lisbon
    - Ryanair and TAP both fly daily from Dublin to Lisbon, with fares from €39 in February.
    - We spent a wonderful week in Portugal, riding old trams and eating far too many custard tarts.
  - - Why was I charged twice?
    - A pending payment may show beside the final one. It should vanish from your statement within five days.
    - Barclays was fined on Monday after the Bank of England found errors in thousands of card transactions.
  - - python sort a dict by value
    - "Call sorted(prices.items(), key=lambda pair: pair[1]) and pass the result to dict()."
    - Guido van Rossum began the language in Amsterdam, over the Christmas holiday of 1989.
  - - Is the film worth seeing?
    - A warm, funny and beautifully acted comedy, with Olivia Colman at her very best.
    - Two dreary hours of car chases and shouting. Even Tom Hardy looks bored.
  - - when to prune roses
    - Cut them back in late winter, just above a bud that faces outwards, and burn any diseased wood.
    - The gardens at Sissinghurst in Kent are not bad in June, though the car park fills early.
  - - who won the match last night
    - Arsenal beat Napoli 3-1 in London, with two late goals from Bukayo Saka.
    - Rain stopped play in Melbourne, and India must now win the last test to save the series.
  - - What causes tides?
    - The Moon's gravity pulls the oceans into two bulges, and the Earth turns beneath them twice a day.
    - In the Bay of Fundy, between Nova Scotia and New Brunswick, the sea rises by sixteen metres.
  - - cancel my subscription
    - You can end your plan at any time under Settings, then Billing. You keep access until the month is over.
    - Netflix has raised its prices again, and honestly I no longer think it is worth the money.
  - - landlord won't return deposit
    - A tenant may apply to the small claims court if the deposit is not repaid within thirty days.
    - Mr Kowalski was a kind landlord, who fixed the boiler himself and never once put up the rent.
  - - laptop battery drains overnight
    - Turn off wake on network access, and look for programs that keep the machine from sleeping.
    - The new Lenovo is light and fast, but its battery is a real disappointment.
  - - thanks, that fixed it
    - You're welcome! Let us know if there is anything else that we can help with.
    - Priya from Siemens in Munich wrote back on Friday to say that the repair had not worked after all.
scripts:
  French: Où est la gare ? Hélène prend le train pour Genève à huit heures.
  German: Die Größe passt leider nicht, und Jürgen möchte die Schuhe zurückgeben.
  Vietnamese: Món phở ở Hà Nội rất ngon, tôi muốn quay lại.
  Russian: Вчера Мария потеряла свою карту в Москве.
  Greek: Το πλοίο για την Κρήτη φεύγει το βράδυ.
  Arabic: وصل أحمد إلى القاهرة صباح اليوم.
  Hindi: दिल्ली में आज बहुत गर्मी है।
  Chinese: 请问，去北京的火车几点出发？
  Japanese: 東京でとてもおいしいラーメンを食べました。
  Korean: 서울에서 친구를 만나서 정말 기뻤어요.
