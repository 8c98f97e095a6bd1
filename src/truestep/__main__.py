from truestep.commands.main import main

raise SystemExit(main())
