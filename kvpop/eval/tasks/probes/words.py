"""The words that probes make their values from."""


def _words(text: str) -> tuple[str, ...]:
    return tuple(word.replace("_", " ") for word in text.split())


FIRST_NAMES = _words(
    "Abigail Adrian Aisha Akira Alma Amara Anders Anika Arjun Astrid Beatriz Bilal Bruno Camille Carmen "
    "Cedric Chiara Conrad Dalia Darius Delia Dmitri Edith Elias Emeka Esther Farah Felix Fiona Gideon Greta "
    "Hamid Hana Hector Ines Ingrid Irene Isaac Ivan Jamal Joanna Jonas Kamala Kenji Lars Leila Lionel Lucia "
    "Magnus Malik Marta Mateo Maeve Miriam Nadia Naomi Nikhil Noor Olga Omar Oscar Paloma Pavel Priya "
    "Quentin Rafael Renata Rohan Rosa Ruben Sanjay Selma Silas Sofia Stefan Tamara Tariq Tessa Tobias "
    "Ursula Vera Wanda Xavier Yara Yusuf Zofia"
)
LAST_NAMES = _words(
    "Abernathy Achterberg Adeyemi Alvarado Andersson Balogun Banerjee Barzani Beaumont Bergstrom Bianchi "
    "Blackwood Brennan Calloway Cardoso Castellano Chaudhry Dalgaard Delacroix Demir Dragomir Driscoll "
    "Eriksen Esposito Fairbanks Farrow Ferreira Fontaine Fujimoto Gallagher Garrido Goldfarb Haddad "
    "Halloran Hartmann Hayashi Holloway Horvath Ibarra Iwasaki Jankowski Kaplan Karimi Kowalczyk Kruger "
    "Laurent Lindqvist Lombardi Macready Marchetti Mbeki Mendoza Moreau Mwangi Nakamura Navarro Novak "
    "Nyberg Okafor Olmstead Ortega Pappas Pemberton Petrov Quiroga Rahman Ramaswamy Redfern Rosales "
    "Sandoval Sarkisian Schreiber Sokolov Takeda Thackeray Toivonen Underhill Valdez Vasquez Verhoeven "
    "Wainwright Whitlock Winslow Yamada Yilmaz Zielinski"
)
# Real towns that seldom come up, in English spelling without accents.
PLACES = _words(
    "Aalen Abancay Akureyri Albi Alotau Ambato Antsirabe Arendal Armidale Arua Ascoli_Piceno Atar Aveiro "
    "Bafoussam Bahir_Dar Balkhash Ballarat Bandarban Banska_Bystrica Batumi Bayreuth Bemidji Berat Bitola "
    "Blenheim Bodo Bolgatanga Braganca Brasov Bukittinggi Bundaberg Butare Cahors Cajamarca Castlebar Celje "
    "Cesis Chachapoyas Chipata Chitral Cienfuegos Cobh Coburg Comayagua Corner_Brook Coyhaique Cuneo "
    "Daugavpils Dedza Deventer Dharwad Dumaguete Dumfries Durbuy Eger Eldoret Elko Encarnacion Erzurum "
    "Esbjerg Esquel Evora Falun Fianarantsoa Flin_Flon Francistown Garoua Geraldton Ghardaia Gisborne "
    "Gjirokaster Goslar Gulu Gyumri Haapsalu Hakodate Hamar Hexham Hirosaki Hokitika Huaraz Huesca Ifrane "
    "Iloilo Imphal Invercargill Ioannina Iringa Jelgava Jihlava Jinja Joensuu Jorhat Kajaani Kalgoorlie "
    "Kamloops Kampot Karakol Kars Kasama Kastoria Kavala Kericho Khujand Kiruna Klaipeda Kokkola Koper "
    "Korhogo Kuantan Kuopio Kushiro Kutaisi Labasa Laramie Launceston Leeuwarden Lerwick Lienz Loja Lubango "
    "Ludlow Maasin Macerata Mahajanga Manizales Maribor Matagalpa Matera Matsue Maun Mbarara Mildura Miri "
    "Mokpo Moncton Mondovi Morioka Mount_Isa Mzuzu Nakuru Namur Narvik Naryn Nizwa Nyeri Oamaru Ohrid "
    "Olomouc Olsztyn Oradea Oruro Osijek Ostuni Otjiwarongo Oudtshoorn Paducah Pakse Parakou Parnu Paysandu "
    "Pecs Penrith Petrolina Phitsanulok Pocatello Popayan Porvoo Prizren Puno Quelimane Quimper Rajshahi "
    "Rauma Ribe Rimouski Rivne Rodez Salalah Sandakan Saumur Sfax Shillong Sibiu Sikasso Siliguri Sligo "
    "Sokode Sopron Soria Stornoway Sucre Sundsvall Swakopmund Tabora Tacna Tarija Tartu Tawau Telavi Teruel "
    "Thurso Timaru Tlemcen Toliara Toowoomba Torun Tottori Tozeur Tralee Trelew Trencin Tromso Tsumeb Tuzla "
    "Udine Umea Urgench Uyuni Vaasa Valdivia Vannes Varazdin Viljandi Visby Viseu Viterbo Wagga_Wagga "
    "Whanganui Whitehorse Whyalla Wismar Yakima Yazd Yellowknife Zadar Zamora Zamosc Zomba Zutphen Zwolle"
)
MONTHS = _words("January February March April May June July August September October November December")
ADJECTIVES = _words(
    "bitter brave bright broken careful cheerful clumsy crooked curious damp distant dusty eager early "
    "empty famous fierce foolish frozen gentle golden heavy hidden hollow humble hungry jolly lazy little "
    "lonely loud lucky modest muddy narrow nervous patient plain polite proud quiet rapid rusty salty shiny "
    "silent simple sleepy slow smooth sour steady sticky stubborn sudden tender tidy tired wild wooden"
)
NOUNS = _words(
    "apple barrel basket blanket bottle bridge bucket button camel candle carpet castle chimney cloud "
    "curtain donkey drum engine feather fence forest goat hammer helmet island jacket ladder letter market "
    "mirror monkey mountain needle onion orchard oven paddle parrot pencil piano pillow pocket potato "
    "rabbit ribbon river saddle shadow shovel spider spoon squirrel stable teapot tiger tower trumpet "
    "tunnel turtle umbrella valley wagon whistle window"
)
VERBS = _words(
    "argues arrives bends blinks bounces climbs crawls dances dreams drifts escapes fades floats glows "
    "grows hides hums jumps laughs leans listens melts nods paints returns rolls shivers sings sinks sleeps "
    "smiles sneezes spins stumbles swims travels waits wanders whispers yawns"
)
CODE_VERBS = _words(
    "apply build check clear close decode drain emit encode fetch filter flush format index load lock merge "
    "pack parse patch poll probe purge queue read render reset resolve retry rotate scan seal send sort "
    "split sync trace trim verify wrap"
)
CODE_NOUNS = _words(
    "batch block bucket buffer cache channel chunk column config cursor digest entry event field frame "
    "graph handle header host journal label layer ledger limit manifest node offset packet page payload "
    "quota record route schema segment session shard socket stream table ticket token vector worker"
)
